"""KerasHub's preset format, in both directions.

Nothing here imports KerasHub, or builds what a file names.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from tpu_tune.errors import UserError
from tpu_tune.families.config import Config
from tpu_tune.model.config import ModelConfig, differences
from tpu_tune.presets import gemma, llama, qwen
from tpu_tune.presets.form import Form, serialized

FORMS = {
    "GemmaBackbone": gemma.GEMMA,
    "Gemma3Backbone": gemma.GEMMA3,
    "LlamaBackbone": llama.LLAMA,
    "Llama3Backbone": llama.LLAMA3,
    "MistralBackbone": llama.MISTRAL,
    "MixtralBackbone": llama.MIXTRAL,
    "QwenBackbone": qwen.QWEN2,
    "Qwen3Backbone": qwen.QWEN3,
    "Qwen3MoeBackbone": qwen.QWEN3_MOE,
}


def recognize(config: dict[str, Any], model: str) -> tuple[Form, ModelConfig, list[str]]:
    """The form and spec of a preset's `config.json`, and the dropout that it asks for."""
    kind, fields = config.get("class_name"), config.get("config")
    if not isinstance(kind, str) or kind not in FORMS or not isinstance(fields, dict):
        raise UserError(f"{model} is a preset of the class {kind!r}. tpu-tune knows: {', '.join(FORMS)}.")
    reader = Config(fields, f"config.json of {model}")
    reader.allow("name|trainable")
    if any(word in str(fields.get("dtype")) for word in ("Quantized", "DTypePolicyMap", "_from_")):
        reader.refuse("dtype", "the preset is quantized. Use one that is not")
    model_config = FORMS[kind].read_spec(reader)
    reader.refuse_unread()
    return FORMS[kind], model_config, reader.dropouts()


def describe(
    model_config: ModelConfig, model_type: str, tokenizers: Collection[str]
) -> tuple[Form, ModelConfig, dict[str, Any]]:
    """A form that can hold `spec`, the spec as it holds it, and its `config.json`.

    The model's own family goes first, and then one with a class among `tokenizers`. A backbone that cannot
    tie its head gets a copy of the embeddings.
    """

    def distance(kind: str) -> tuple[bool, bool]:
        return model_type not in FORMS[kind].model_types, not set(FORMS[kind].tokenizers) & set(tokenizers)

    kinds, lost = sorted(FORMS, key=distance), {}
    for kind in kinds:
        config = serialized(kind, FORMS[kind].write_config(model_config))
        held = recognize(config, kind)[1]
        lost[kind] = differences(
            dataclasses.replace(model_config, tied_head=model_config.tied_head and held.tied_head), held
        )
        if not lost[kind]:
            return FORMS[kind], held, config
    own = model_type in FORMS[kinds[0]].model_types
    reason = f"{kinds[0]} would differ in {', '.join(lost[kinds[0]])}" if own else f"it has no {model_type}"
    raise UserError(f"KerasHub cannot hold this model: {reason}. Use --format hf.")
