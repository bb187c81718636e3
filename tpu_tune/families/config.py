"""Reads a Hugging Face config field by field, so that a field nobody read can be refused."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from tpu_tune.errors import UserError
from tpu_tune.model.spec import RopeScaling
from tpu_tune.moe.experts import Experts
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
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Config:
    def __init__(self, fields: Mapping[str, Any], model: str, prefix: str = "") -> None:
        self._fields, self._model, self._prefix = fields, model, prefix
        self._read: set[str] = set()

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

    def rope(self, usual_theta: float) -> dict[str, Any]:
        """The spec's rotary fields, from transformers 5's `rope_parameters` or the older pair."""
        name = "rope_scaling" if self.get("rope_scaling") else "rope_parameters"
        if not isinstance(fields := self.get(name) or {}, dict):
            self.refuse(name, "it must be an object")
        rope = Config(fields, self._model, f"{name}.")
        theta = rope.number("rope_theta", self.number("rope_theta", usual_theta))
        for owner in (self, rope):
            if owner.get("partial_rotary_factor") not in (None, 1):
                owner.refuse("partial_rotary_factor", "tpu-tune rotates whole heads only")
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "default":
            scaling = None
        elif kind == "linear":
            scaling = RopeScaling(rope.number("factor"))
        elif kind == "llama3":
            context = rope.count("original_max_position_embeddings")
            band = (context / rope.number("high_freq_factor"), context / rope.number("low_freq_factor"))
            scaling = RopeScaling(rope.number("factor"), band)
        else:
            self.refuse(name, "the known rope types are default, linear and llama3")
        rope.refuse_unread()
        return {"rope_theta": theta, "rope_scaling": scaling}

    def experts(self, count: int, top_k: int, renormalize: bool = True) -> Experts:
        """`count` and `top_k` are the family's defaults."""
        count = self.count("num_local_experts", self.count("num_experts", count))
        if (top_k := self.count("num_experts_per_tok", top_k)) > count:
            self.refuse("num_experts_per_tok", f"it must be from 1 to the {count} experts")
        balance = (
            0.0
            if self.get("router_aux_loss_coef", 1) in (0, None)
            else self.number("router_aux_loss_coef", 0.001)
        )
        return Experts(count, top_k, renormalize=renormalize, balance_weight=balance)

    def refuse_unread(self) -> None:
        """Refuses any field that is switched on and that nothing has read."""
        for architecture in self.get("architectures") or ():
            if not str(architecture).endswith("ForCausalLM"):
                self.refuse("architectures", "tpu-tune tunes causal language models only")
        for name, value in self._fields.items():
            if value and name not in self._read and not _NO_MATHEMATICS.fullmatch(name):
                self.refuse(
                    name,
                    "tpu-tune does not implement it and will not ignore it. If it does not change what "
                    "the model computes, remove it from a local copy",
                )

    def refuse(self, name: str, reason: str) -> NoReturn:
        found = (
            f"has {self._prefix}{name} = {reprlib.repr(self._fields[name])}"
            if name in self._fields
            else (f"lacks {self._prefix}{name}")
        )
        raise UserError(f"The config.json of {self._model} {found}: {reason}.")
