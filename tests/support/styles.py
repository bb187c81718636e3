"""Chat templates with the habits of Gemma's, Llama 3's and Qwen3's, and chats to try them on."""

import json

from tests.support.data import turns

# Trims, renames the assistant, and folds the system message and the tools into the first turn.
GEMMA = """{{ bos_token }}
{%- set head = (messages[0].content ~ '\n\n' if messages[0].role == 'system' else '') ~ (tools | tojson if tools else '') %}
{%- for m in messages if m.role != 'system' %}
{{- '<turn>' ~ ('model' if m.role == 'assistant' else 'user') ~ '\n' ~ (head if loop.first else '') ~ m.content | trim }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ '<end>\n' }}
{%- endfor %}{{ '<turn>model\n' if add_generation_prompt }}"""

# Always has a dated system turn, prints a call in place of the text, and quotes a tool's result.
LLAMA_3 = """{{ bos_token }}
{%- if strftime_now is defined %}{% set day = strftime_now("%d %b %Y") %}{% else %}{% set day = 'never' %}{% endif %}
{{- '<turn>system\n\nToday: ' ~ day ~ '\n' ~ (tools | tojson if tools else '') }}
{{- (messages[0].content | trim if messages[0].role == 'system' else '') ~ '<end>' }}
{%- for m in messages if m.role != 'system' %}
{{- '<turn>' ~ m.role | replace('tool', 'ipython') ~ '\n\n' }}
{%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}
{%- else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif %}{{ '<end>' }}
{%- endfor %}{{ '<turn>assistant\n\n' if add_generation_prompt }}"""

# Keeps thoughts only after the last question, and gives the last answer an empty one.
QWEN_3 = """{{ '<turn>system\n' ~ tools | tojson ~ '</s>\n' if tools }}
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
{{- '<turn>' ~ m.role | replace('tool', 'user') ~ '\n' }}
{%- if m.role == 'assistant' %}
{%- set parts = m.content.split('</think>') %}
{%- set thought = m.reasoning_content or (parts[0] | replace('<think>', '') if parts[1:] else '') %}
{%- if loop.index0 > ns.asked and (loop.last or thought) %}{{ '<think>\n' ~ thought | trim ~ '\n</think>\n\n' }}{% endif %}
{{- parts[-1].lstrip('\n') }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}{{ '</s>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"""

FUNCTION = {"name": "weather", "arguments": {"city": "Zürich"}}
CALL = json.dumps(FUNCTION, ensure_ascii=False)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
MANY_TURNS = [
    {"role": "system", "content": "Be brief."},
    *turns("Say hi", "hi é", "hi", "hi", "And?", "Bye."),
]
WITH_TOOLS = [
    *turns("Is it warm?"),
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]},
    {"role": "tool", "content": "31 degrees"},
    *turns("", "Yes.", "Thanks", "Bye.")[1:],
]
