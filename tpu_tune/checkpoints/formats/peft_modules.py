"""The modules that PEFT adapts, and the way between their adapters and ours.

A module may hold several of our kernels: GPTBigCode's `c_attn`, or the experts' `gate_up_proj`. Each kernel
has an A of its own here, so together they make one adapter of a higher rank, whose B is block-diagonal.
PEFT stacks the experts' A and interleaves their B.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tpu_tune.families.common.hf import HfFamily, torch_groups
from tpu_tune.families.common.stored_tensors import StoredTensor
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import weights

PREFIX = "base_model.model."


@dataclass(frozen=True)
class Module:
    name: str
    """As transformers has it once it is loaded. `{}` is the block's number."""
    kernels: tuple[Weight, ...]

    @property
    def layers(self) -> tuple[int, ...]:
        return self.kernels[0].layers

    @property
    def per_expert(self) -> bool:
        """Then `name` is a parameter, and PEFT wraps the module that holds it."""
        return self.kernels[0].per_expert

    def stored(self, leaf: str, rank: int) -> StoredTensor:
        """How PEFT holds "lora_a" or "lora_b" at `rank`."""
        parts = tuple(
            _adapter(kernel, leaf, rank) for kernel in self.kernels[: 1 if leaf == "lora_a" else None]
        )
        first = parts[0]
        groups = (
            (("experts", "rank"), first.inputs) if leaf == "lora_a" else (first.outputs, ("rank", "experts"))
        )
        return StoredTensor(self.name, parts, groups if self.per_expert else torch_groups(first))

    def joined(
        self, adapters: Mapping[Weight, tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """PEFT's A and B, from one block's pair for each of our kernels that has one."""
        a = np.concatenate([a for a, _ in adapters.values()], axis=-1)
        rank, axis = a.shape[-1], int(self.per_expert)
        columns = []
        for kernel in self.kernels:
            shape = _adapter(kernel, "lora_b", rank // len(adapters)).shape
            rows = [b if owner == kernel else np.zeros(shape, b.dtype) for owner, (_, b) in adapters.items()]
            columns.append(np.concatenate(rows, axis))
        return self.stored("lora_a", rank).tensors([a])[0], self.stored("lora_b", rank).tensors(columns)[0]


def modules(family: HfFamily, model_config: ModelConfig) -> list[Module]:
    kernels: dict[tuple[str, tuple[int, ...]], list[Weight]] = {}
    for weight in weights(model_config).values():
        if weight.lora_target:
            name = family.module(weight)
            if weight.per_expert:
                parameter = "down_proj" if weight.lora_target == "ffw_linear" else "gate_up_proj"
                name = f"model.layers.{{}}.{family.experts_module}.{parameter}"
            kernels.setdefault((name.replace(*family.loaded_as, 1), weight.layers), []).append(weight)
    return [Module(name, tuple(parts)) for (name, _), parts in kernels.items()]


def tensor_name(module: Module, adapted: list[Module], block: int, leaf: str) -> str:
    name = module.name.format(block)
    if module.per_expert:  # One wrapper for each adapted parameter, the first one innermost.
        banks = [other for other in adapted if other.per_expert]
        name = name.rpartition(".")[0] + ".base_layer" * (len(banks) - 1 - banks.index(module))
    return f"{PREFIX}{name}.lora_{leaf[-1].upper()}.weight"


def _adapter(kernel: Weight, leaf: str, rank: int) -> Weight:
    a, b = kernel.adapters(rank)
    return a if leaf == "lora_a" else b
