"""The rotary positions in a Hugging Face config.

transformers 5 has `rope_parameters`, where earlier versions have `rope_theta` and `rope_scaling`.
"""

import math
from dataclasses import replace
from typing import Any

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.layers import linear_rope
from tpu_tune.model.layers.rope import LongRope, Rope, RopeScaling, Yarn

GLOBAL, LOCAL = "full_attention", "sliding_attention"
"""The values of `layer_types`, and the keys of `rope_parameters` where those layers differ."""

_CONTEXT, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
_BAND = (_CONTEXT, "low_freq_factor", "high_freq_factor")
_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


def parameters(config: ConfigReader) -> ConfigReader:
    """The object that says how a model with one rotation scales it."""
    return config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read(config: ConfigReader, *, theta: float = 10_000.0, may_be_partial: bool = False) -> Rope:
    """transformers rotates a part of each head only in the families that say `may_be_partial`."""
    theta = config.number("rope_theta", theta)
    rope = _read_parameters(config, parameters(config), theta, may_be_partial)
    if config.get("rope_parameters") and config.get("rope_scaling"):  # Our exports have both spellings.
        newer = _read_parameters(config, config.part("rope_parameters"), theta, may_be_partial)
        if newer != rope:
            config.refuse("rope_parameters", "rope_theta and rope_scaling say otherwise. Keep one spelling")
    return rope


def read_local_and_global(config: ConfigReader, local_theta: float, global_theta: float) -> tuple[Rope, Rope]:
    """Where each type of layer has its own rotation. The older spelling scales the global layers only."""
    by_type = config.part("rope_parameters")
    if "rope_type" in by_type or "rope_theta" in by_type:
        config.refuse(
            "rope_parameters",
            f"this family has a rotation for each type of layer, so put those fields under {GLOBAL}, and any "
            f"for the others under {LOCAL}",
        )
    local_rope = _read_parameters(config, by_type.part(LOCAL), local_theta)
    global_rope = _read_parameters(config, by_type.part(GLOBAL), global_theta)
    if config.get("rope_scaling"):
        global_rope = _read_parameters(config, config.part("rope_scaling"), global_rope.theta)
    if any(
        isinstance(rope.scaling, Yarn) and not rope.scaling.truncate for rope in (local_rope, global_rope)
    ):
        config.refuse("rope_parameters", "transformers ignores YaRN's truncate here, and other tools do not")
    return local_rope, global_rope


def _read_parameters(
    config: ConfigReader, fields: ConfigReader, theta: float, may_be_partial: bool = False
) -> Rope:
    theta = fields.number("rope_theta", theta)
    kind = fields.get("rope_type", fields.get("type", "default"))
    if kind not in _TYPES:
        name = "rope_type" if "rope_type" in fields else "type"
        fields.refuse(name, f"the known rope types are {', '.join(_TYPES)}")
    config.allow(_SHARE)
    holder = fields if _SHARE in fields else config
    share = holder.optional_number(_SHARE) or 1.0
    if share > 1:
        holder.refuse(_SHARE, "it must be at most 1")
    if kind == "proportional":
        return replace(linear_rope(theta, fields.number("factor", 1.0)), pair_share=share)
    if share != 1 and not may_be_partial:
        holder.refuse(_SHARE, "transformers rotates whole heads in this family, and other tools do not")
    return replace(_read_scaled(config, fields, kind, theta), head_share=share)


def _read_scaled(config: ConfigReader, fields: ConfigReader, kind: str, theta: float) -> Rope:
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return linear_rope(theta, fields.number("factor"))
    if kind == "llama3":
        return Rope(theta, RopeScaling(fields.number("factor"), fields.rope_band(*_BAND)))
    context = read_context(config, fields)
    factor = fields.optional_number("factor") or config.count("max_position_embeddings") / context
    amplitude = fields.optional_number("attention_factor")
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1), context)) if context > 1 else 1.0
        scaling = LongRope(context, fields.numbers("short_factor"), fields.numbers("long_factor"))
        return Rope(theta, scaling, amplitude or usual)
    if theta <= 1:
        (fields if "rope_theta" in fields else config).refuse("rope_theta", "YaRN needs one above 1")
    fields.allow("max_position_embeddings")  # Some configs repeat it here.
    yarn = Yarn(
        factor,
        context,
        fields.optional_number("beta_fast") or 32.0,
        fields.optional_number("beta_slow") or 1.0,
        fields.switch("truncate", True),
    )
    mscale, all_dim = (fields.number_or_zero(name) for name in ("mscale", "mscale_all_dim"))
    usual = yarn.sharpening(mscale) / yarn.sharpening(all_dim) if mscale and all_dim else yarn.sharpening(1)
    return Rope(theta, yarn, amplitude or usual)


def read_context(config: ConfigReader, fields: ConfigReader) -> int:
    """The length of pre-training. As in transformers, a value outside the rope's `fields` wins."""
    stated = [each.optional_count(_CONTEXT) for each in (config, fields)]
    return stated[0] or stated[1] or config.count("max_position_embeddings")


def check_fit(config: ConfigReader, rope: Rope, head_dim: int) -> None:
    """Refuses a rotation that heads of this size cannot have."""
    size = rope.pairing(head_dim).size
    if size % 2 or not size:
        config.refuse(_SHARE, f"it leaves {size} of a head's {head_dim} features, and rotation needs pairs")
    scaling = rope.scaling
    if isinstance(scaling, LongRope) and {len(scaling.short_factors), len(scaling.long_factors)} != {
        size // 2
    }:
        name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        config.refuse(name, f"short_factor and long_factor need a number for each of {size // 2} pairs")


def write_parameters(rope: Rope) -> dict[str, Any]:
    """As `rope_parameters`."""
    scaling = rope.scaling
    fields: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.theta}
    if isinstance(scaling, RopeScaling):
        fields |= {"rope_type": "llama3" if scaling.band else "linear", "factor": scaling.factor}
        fields |= zip(_BAND, scaling.band or (), strict=False)
    elif isinstance(scaling, Yarn):
        fields |= {"rope_type": "yarn", "factor": scaling.factor, "truncate": scaling.truncate}
        fields |= {"beta_fast": scaling.beta_fast, "beta_slow": scaling.beta_slow}
    elif isinstance(scaling, LongRope):
        fields |= {"rope_type": "longrope", "short_factor": list(scaling.short_factors)}
        fields |= {"long_factor": list(scaling.long_factors)}
    if isinstance(scaling, Yarn | LongRope):
        fields |= {_CONTEXT: scaling.context, "attention_factor": rope.amplitude}
    if rope.pair_share != 1:
        fields |= {"rope_type": "proportional", _SHARE: rope.pair_share}
    return fields


def write(rope: Rope) -> dict[str, Any]:
    """In the older spelling, which every version of transformers reads."""
    return _older_spelling(write_parameters(rope))


def with_older_spelling(config: dict[str, Any]) -> dict[str, Any]:
    """Repeats `rope_parameters` in the older spelling, the only one that Ollama reads.

    That spelling has one rotation, so a model with one for each type of layer stays as it is.
    """
    fields = config.get("rope_parameters")
    if not fields or GLOBAL in fields or LOCAL in fields or config.get("rope_scaling"):
        return config
    return config | {name: value for name, value in _older_spelling(fields).items() if value}


def _older_spelling(fields: dict[str, Any]) -> dict[str, Any]:
    scaling = {name: value for name, value in fields.items() if name != "rope_theta"}
    is_plain = scaling.get("rope_type", scaling.get("type", "default")) == "default"
    return {"rope_theta": fields.get("rope_theta"), "rope_scaling": None if is_plain else scaling}
