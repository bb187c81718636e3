from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import data, models, styles
from tests.support.data import turns
from tpu_tune.data.chat import sandbox
from tpu_tune.data.chat.sandbox import TemplateLimitError, TemplateSandbox

FOR_EVER = "{% for a in range(90000) %}{% for b in range(90000) %}{% endfor %}{% endfor %}"


def doubling(start, step):
    loop = f"{{% for _ in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{{{{ n.x }}}}"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.01)


@pytest.mark.parametrize(
    "template",
    [
        FOR_EVER,
        "{% set r = range(90000) | list %}{% for a in r if -1 in r %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n - 1), f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
    ids=["loops", "a loop's condition", "recursion"],
)
def test_an_endless_template_is_stopped_in_any_thread(impatient, template):
    with ThreadPoolExecutor(1) as pool, pytest.raises(TemplateLimitError, match="seconds for one chat"):
        pool.submit(TemplateSandbox(template).render, turns("hi"), None).result()


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'ab' * 10 ** 11 }}",
        "{{ 10 ** 11 * [1] }}",
        "{{ 7 ** (7 ** 20) }}",
        "{{ 'a' | center(10 ** 11) }}",
        "{{ ['a'] | map('center', 10 ** 11) | list }}",
        "{{ 'a'.ljust(10 ** 11) }}",
        "{{ 'a\nb' | indent(10 ** 11) }}",
        "{{ [[1]] | tojson(indent=10 ** 11) }}",
        "{{ '%99999999999s' % 'a' }}",
        "{{ '{:99999999999}'.format('a') }}",
        "{% set s = 'a' * 10 ** 6 %}{{ s.replace('a', s) }}",
        "{% set s = 'a' * 10 ** 6 %}{{ s | join(s) }}",
        "{% set s = 'a' * 10 ** 6 %}{{ s.join(s) }}",
        "{% set s = 'a' * 10 ** 6 %}{% for _ in range(90000) %}{{ s }}{% endfor %}",
        doubling("'a'", "n.x + n.x"),
        doubling("'a'", "n.x ~ n.x"),
        doubling("3", "n.x * n.x"),
        doubling("['a' * 10 ** 5]", "n.x + n.x"),
        doubling("'a' * 10 ** 5", "[n.x, n.x]"),
        doubling("'a' * 10 ** 5", "dict(a=n.x, b=n.x)"),
    ],
)
def test_a_template_that_builds_a_huge_value_is_stopped(template):
    with pytest.raises(TemplateLimitError, match="over the limit of 8,388,608 characters"):
        TemplateSandbox(template).render(turns("hi"), None)


def test_skipping_bad_rows_does_not_skip_a_template_that_only_loops_on_real_chats(impatient, llama):
    template = f"{{% if messages[0].content == 'Go' %}}{FOR_EVER}{{% endif %}}{models.CHATML_STYLE}"
    tokenizer = data.tokenizer_in(llama, chat_template=template)
    with pytest.raises(TemplateLimitError):
        data.corpus([{"messages": turns("Go", "No")}], tokenizer, skip_bad_rows=True)


BUSY = """{% set n = namespace(all=[]) %}{% macro show(a, b=(1, 2)) %}{{ a ~ b }}{% endmacro %}
{% for m in messages if m.content %}{% set n.all = n.all + [{'at': loop.revindex * 2 ** 3 % 5}] %}
  {% for key, value in m.items() %}{% generation %}{{ show(key) }}{% endgeneration %}
  {{ loop.length }}{% endfor %}
  {{ '%s: %3d' % (m.role, loop.index) }}{{ '{{"a": {}}}'.format(m.thinking) }}{{ '-' * 3 }}{{ missing }}
{% endfor %}{{ n.all | map(attribute='at') | join(', ') }}{{ '; '.join(messages | map(attribute='role')) }}
{{ tools | tojson(indent=2) | replace('a', 'bb') | indent(2) }}{{ 'a'.center(5) }}{{ documents }}"""


@pytest.mark.parametrize("template", [BUSY, styles.GEMMA, styles.QWEN_3], ids=["busy", "gemma", "qwen3"])
def test_the_text_is_that_of_transformers(template):
    chat = [*styles.WITH_TOOLS[:-1], styles.WITH_TOOLS[-1] | {"reasoning_content": "hm"}]
    (expected,), _ = render_jinja_template([chat], styles.TOOLS, chat_template=template, bos_token="<s>")
    assert TemplateSandbox(template).render(chat, styles.TOOLS, bos_token="<s>") == expected
