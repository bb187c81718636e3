"""Model families. Each is a reader of its config and a table of its weight names, not another model."""

from typing import Any

from tpu_tune.errors import UserError
from tpu_tune.families import gemma, granite_moe, llama, mistral, mixtral, qwen3_moe
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.spec import Spec

FAMILIES = {
    "gemma": gemma.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "granitemoe": granite_moe.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
}


def recognize(config: dict[str, Any], model: str) -> tuple[Family, Spec]:
    """The family and spec of a Hugging Face `config.json`."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"{model} has the model type {kind!r}. tpu-tune knows: {', '.join(FAMILIES)}.")
    reader = Config(config, model)
    spec = FAMILIES[kind].read_spec(reader)
    reader.refuse_unread()
    return FAMILIES[kind], spec
