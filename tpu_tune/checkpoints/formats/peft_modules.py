"""The modules that PEFT adapts, and the way between their adapters and ours.

A module may hold several of our kernels: GPTBigCode's `c_attn`, or the experts' `gate_up_proj`. Each kernel
has an A of its own here, so together they make one adapter of a higher rank, whose B is block-diagonal.
PEFT stacks the experts' A and interleaves their B.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tpu_tune.families.family import Family, torch_groups
from tpu_tune.families.storage import Stored
from tpu_tune.model.config import LORA_TARGETS, ModelConfig, Weight, weights

PREFIX = "base_model.model."


@dataclass(frozen=True)
class Module:
    name: str
    """As transformers has it once it is loaded. `{}` is the block's number."""
    kernels: tuple[Weight, ...]

    @property
    def is_bank(self) -> bool:
        """Then `name` is a parameter, and PEFT wraps the module that holds it."""
        return self.kernels[0].is_bank

    def stored(self, leaf: str, rank: int) -> Stored:
        """How PEFT holds "lora_a" or "lora_b" at `rank`."""
        parts = tuple(
            _adapter(kernel, leaf, rank) for kernel in self.kernels[: 1 if leaf == "lora_a" else None]
        )
        first = parts[0]
        groups = (
            (("experts", "rank"), first.inputs) if leaf == "lora_a" else (first.outputs, ("rank", "experts"))
        )
        return Stored(self.name, parts, groups if self.is_bank else torch_groups(first))

    def joined(
        self, adapters: Mapping[Weight, tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """PEFT's A and B, from one block's pair for each of our kernels that has one."""
        a = np.concatenate([a for a, _ in adapters.values()], axis=-1)
        rank, axis = a.shape[-1], int(self.is_bank)
        columns = []
        for kernel in self.kernels:
            shape = _adapter(kernel, "lora_b", rank // len(adapters)).shape
            rows = [b if owner == kernel else np.zeros(shape, b.dtype) for owner, (_, b) in adapters.items()]
            columns.append(np.concatenate(rows, axis))
        return self.stored("lora_a", rank).tensors([a])[0], self.stored("lora_b", rank).tensors(columns)[0]


def modules(family: Family, model_config: ModelConfig) -> list[Module]:
    kernels: dict[str, list[Weight]] = {}
    for weight in weights(model_config).values():
        if weight.name == "kernel" and target(weight) in LORA_TARGETS:
            name = family.module(weight)
            if weight.is_bank:
                parameter = "down_proj" if target(weight) == "ffw_linear" else "gate_up_proj"
                name = f"model.layers.{{}}.{family.experts_module}.{parameter}"
            kernels.setdefault(name.replace(*family.loaded_as, 1), []).append(weight)
    return [Module(name, tuple(parts)) for name, parts in kernels.items()]


def target(kernel: Weight) -> str:
    return kernel.layer.rpartition("/")[2]


def tensor_name(module: Module, adapted: list[Module], block: int, leaf: str) -> str:
    name = module.name.format(block)
    if module.is_bank:  # One wrapper for each adapted parameter, the first one innermost.
        banks = [other for other in adapted if other.is_bank]
        name = name.rpartition(".")[0] + ".base_layer" * (len(banks) - 1 - banks.index(module))
    return f"{PREFIX}{name}.lora_{leaf[-1].upper()}.weight"


def _adapter(kernel: Weight, leaf: str, rank: int) -> Weight:
    bank = kernel.dims[: kernel.is_bank]
    dims = (*bank, *kernel.inputs, "rank") if leaf == "lora_a" else (*bank, "rank", *kernel.outputs)
    sizes = dict(zip(kernel.dims, kernel.shape, strict=True)) | {"rank": rank}
    return dataclasses.replace(
        kernel,
        path=f"{kernel.layer}/{leaf}",
        dims=dims,
        shape=tuple(sizes[dim] for dim in dims),
        inputs=kernel.inputs if leaf == "lora_a" else ("rank",),
    )
