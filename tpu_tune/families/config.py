"""Reads a config field by field, so that a field nobody read can be refused."""

import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from tpu_tune.errors import UserError
from tpu_tune.model.config import Rope, RopeScaling
from tpu_tune.moe.experts import Experts, or_placeholder
from tpu_tune.ops.activations import Activation

# Fields that say where a model came from, or how transformers should run or sample it.
_NO_MATHEMATICS = re.compile(
    r"_.*|.*_version|.*_token_ids?|unsloth_.*|output_.*|return_dict.*|transformers\.js_config|model_type"
    r"|auto_map|(torch_)?dtype|use_cache|cache_implementation|initializer_range|pretraining_tp"
    r"|is_llama_config|is_decoder|id2label|label2id|tokenizer_class|task_specific_params|name_or_path"
    r"|attn_implementation|gradient_checkpointing|chunk_size_feed_forward|max_sequence_length"
    r"|(max|min)_length|do_sample|temperature|top_[kp]|typical_p|num_(beams|beam_groups|return_sequences)"
    r"|.*_penalty"
)
# Dropout changes no logit, and many published configs keep their pre-training rate. Training says so.
_DROPOUT = re.compile(r"(.*_)?dropout|.*_pdrop")
_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Config:
    def __init__(self, fields: Mapping[str, Any], where: str, prefix: str = "") -> None:
        """`where` names the file, for messages."""
        self._fields, self._where, self._prefix = fields, where, prefix
        self._read: set[str] = set()
        self._parts: list[Config] = []

    def part(self, name: str) -> "Config":
        """The object in the field `name`, which may be missing. Its unread fields are refused with ours."""
        if not isinstance(fields := self.get(name) or {}, dict):
            self.refuse(name, "it must be an object")
        self._parts.append(Config(fields, self._where, f"{self._prefix}{name}."))
        return self._parts[-1]

    def default(self, fields: Mapping[str, Any]) -> None:
        self._fields = {**fields, **self._fields}

    def allow(self, pattern: str) -> None:
        """Accepts fields that change nothing that we compute."""
        self._read.update(name for name in self._fields if re.fullmatch(pattern, name))

    def get(self, name: str, default: Any = None) -> Any:
        """The field's value. A null stays None; only a missing field gets `default`."""
        self._read.add(name)
        return self._fields.get(name, default)

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name)
        value = default if value is None else value
        if type(value) is not int or value < 1:
            self.refuse(name, "it must be a whole number above 0")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(name, "it must be a number above 0")
        return float(value)

    def optional_number(self, name: str, default: float | None = None) -> float | None:
        return None if self.get(name, default) is None else self.number(name, default)

    def weight(self, name: str, default: float) -> float:
        """Of a loss, which 0 or null turns off."""
        return self.number(name, default) if self.get(name, default) else 0.0

    def optional_count(self, name: str, default: int | None = None) -> int | None:
        return None if self.get(name, default) is None else self.count(name, default)

    def switch(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False, None):
            self.refuse(name, "it must be true or false")
        return bool(value)

    def activation(self, name: str, default: str) -> Activation:
        value = self.get(name) or default
        if not isinstance(value, str) or value not in _ACTIVATIONS:
            self.refuse(name, f"the known activations are {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[value]

    def heads(self, query: str, key_value: str, usual: int | None = None) -> dict[str, int]:
        heads = self.count(query)
        if heads % (kv_heads := self.count(key_value, usual or heads)):
            self.refuse(key_value, f"it must divide the {heads} attention heads")
        return {"heads": heads, "kv_heads": kv_heads}

    def head_dim(self, usual: int) -> int:
        if (size := self.count("head_dim", usual)) % 2:
            self.refuse("head_dim", "rotary positions need an even head size")
        return size

    def rope(self, usual_theta: float) -> Rope:
        """From transformers 5's `rope_parameters`, or from the older `rope_theta` and `rope_scaling`."""
        self.refuse_partial_rotation()
        theta = self.number("rope_theta", usual_theta)
        rope = self.part("rope_scaling" if self.get("rope_scaling") else "rope_parameters").as_rope(theta)
        has_both = self.get("rope_scaling") and self.get("rope_parameters")  # As our exports have.
        if has_both and self.part("rope_parameters").as_rope(theta) != rope:
            self.refuse("rope_parameters", "rope_theta and rope_scaling say otherwise. Keep one spelling")
        return rope

    def as_rope(self, usual_theta: float) -> Rope:
        self.refuse_partial_rotation()
        theta = self.number("rope_theta", usual_theta)
        kind = self.get("rope_type", self.get("type", "default"))
        if kind == "default":
            return Rope(theta)
        if kind == "linear":
            return linear_rope(theta, self.number("factor"))
        if kind != "llama3":
            name = "rope_type" if "rope_type" in self._fields else "type"
            self.refuse(name, "the known rope types are default, linear and llama3")
        band = self.band("original_max_position_embeddings", "low_freq_factor", "high_freq_factor")
        return Rope(theta, RopeScaling(self.number("factor"), band))

    def band(self, context: str, low: str, high: str) -> tuple[int, float, float]:
        if self.number(high) <= self.number(low):
            self.refuse(high, f"it must be above {low}")
        return self.count(context), self.number(low), self.number(high)

    def refuse_partial_rotation(self) -> None:
        if self.get("partial_rotary_factor") not in (None, 1):
            self.refuse("partial_rotary_factor", "tpu-tune rotates whole heads only")

    def local_blocks(self, usual: Iterable[bool]) -> tuple[bool, ...]:
        """Whether each block keeps to the window: as `layer_types` says, or else as `usual`."""
        local = tuple(usual)
        if (kinds := self.get("layer_types")) is None:
            return local
        if (
            not isinstance(kinds, list)
            or len(kinds) != len(local)
            or not set(map(str, kinds)) <= set(_LAYER_TYPES)
        ):
            self.refuse(
                "layer_types", f"it must name {' or '.join(_LAYER_TYPES)} for each of {len(local)} layers"
            )
        return tuple(_LAYER_TYPES[kind] for kind in kinds)

    def experts(self, count: int, top_k: int, renormalize: bool = True) -> Experts:
        """`count` and `top_k` are the family's defaults."""
        count = self.count("num_local_experts", self.count("num_experts", count))
        if (top_k := self.count("num_experts_per_tok", top_k)) > count:
            self.refuse("num_experts_per_tok", f"it must be from 1 to the {count} experts")
        balance = self.weight("router_aux_loss_coef", 0.001)
        return Experts(count, top_k, renormalize=renormalize, balance_weight=balance)

    def refuse_unread(self) -> None:
        """Refuses any field that is switched on and that nothing has read."""
        if self._fields.get("quantization_config"):
            self.refuse(
                "quantization_config",
                "the weights are quantized. Name the model that they were made from, in --model or in an "
                "adapter's base_model_name_or_path",
            )
        for name, value in self._fields.items():
            if (
                value
                and name not in self._read
                and not (_NO_MATHEMATICS.fullmatch(name) or _DROPOUT.fullmatch(name))
            ):
                self.refuse(
                    name,
                    "tpu-tune does not implement it and will not ignore it. If it does not change what "
                    "the model computes, remove it from a local copy",
                )
        for part in self._parts:
            part.refuse_unread()

    def dropouts(self) -> list[str]:
        own = [
            f"{name} = {value}" for name, value in self._fields.items() if value and _DROPOUT.fullmatch(name)
        ]
        return own + [name for part in self._parts for name in part.dropouts()]

    def refuse(self, name: str, reason: str) -> NoReturn:
        found = (
            f"has {self._prefix}{name} = {reprlib.repr(self._fields[name])}"
            if name in self._fields
            else (f"lacks {self._prefix}{name}")
        )
        raise UserError(f"The {self._where} {found}: {reason}.")


def linear_rope(theta: float, factor: float) -> Rope:
    return Rope(theta, RopeScaling(factor) if factor != 1 else None)


def rope_fields(rope: Rope | None) -> dict[str, Any]:
    """In the older spelling, which every version of transformers reads."""
    rope = rope or Rope()
    scaling: dict[str, Any] | None = None
    if rope.scaling:
        scaling = {"rope_type": "llama3" if rope.scaling.band else "linear", "factor": rope.scaling.factor}
        names = ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor")
        scaling |= zip(names, rope.scaling.band or (), strict=False)
    return {"rope_theta": rope.theta, "rope_scaling": scaling}


def experts_fields(experts: Experts | None) -> dict[str, Any]:
    experts = or_placeholder(experts)
    return {
        "num_local_experts": experts.count,
        "num_experts_per_tok": experts.top_k,
        "router_aux_loss_coef": experts.balance_weight,
    }


def layer_types(local: Iterable[bool]) -> list[str]:
    return [list(_LAYER_TYPES)[is_local] for is_local in local]
