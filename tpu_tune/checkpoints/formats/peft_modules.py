"""The modules that PEFT adapts, and the conversion between their adapters and ours.

A module may hold several of our kernels: GPTBigCode's `c_attn`, or the experts' `gate_up_proj`. Each kernel
has an A of its own here, so together they make one adapter of a higher rank, whose B is block-diagonal.
PEFT stacks the experts' A and interleaves their B.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tpu_tune.families.common.hf import HfFamily, torch_groups
from tpu_tune.families.common.stored_tensors import Joining, StoredTensor
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.mlp import DOWN
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import EMBEDDINGS, HEAD, weights

ADAPTER_FILE = "adapter_model.safetensors"
BASE_FOLDER = "base"
"""Where an export puts the base model, if transformers could load it from nowhere else."""
PREFIX = "base_model.model."
TRAINABLE_TOKENS = "token_adapter.trainable_tokens_delta"
"""The tensor of a table's trainable rows. Despite its name, it holds their values and not their change."""


@dataclass(frozen=True)
class PeftModule:
    name: str
    """As transformers has it once it is loaded. `{}` is the layer's number."""
    kernels: tuple[Weight, ...]
    joining: Joining

    @property
    def name_in_layer(self) -> str:
        return self.name.partition("{}.")[2]

    @property
    def layers(self) -> tuple[int, ...]:
        return self.kernels[0].layers

    @property
    def per_expert(self) -> bool:
        """For expert weights, `name` is a parameter, and PEFT wraps the module that holds it."""
        return self.kernels[0].per_expert

    def stored(self, rank: int) -> tuple[StoredTensor, StoredTensor]:
        """How PEFT holds A and B at `rank`. The kernels share one A, and their B lie side by side."""
        a = self.kernels[0].adapters(rank)[0]
        b_parts = tuple(kernel.adapters(rank)[1] for kernel in self.kernels)
        a_groups, b_groups = torch_groups(a), torch_groups(b_parts[0])
        if self.per_expert:
            a_groups = (("experts", "rank"), a.inputs)
            b_groups = (b_parts[0].outputs, ("rank", "experts"))
        return StoredTensor(self.name, (a,), a_groups), StoredTensor(
            self.name, b_parts, b_groups, self.joining
        )

    @property
    def stored_magnitude(self) -> StoredTensor:
        """How PEFT holds DoRA's magnitudes: one vector, in the order of the module's outputs."""
        parts = tuple(kernel.magnitude() for kernel in self.kernels)
        name = f"{PREFIX}{self.name}.lora_magnitude_vector"
        return StoredTensor(name, parts, torch_groups(parts[0]), self.joining)

    def joined(
        self, adapters: Mapping[Weight, tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """PEFT's A and B, from one layer's A and B for each of our kernels that has an adapter."""
        a = np.concatenate([a for a, _ in adapters.values()], axis=-1)
        rank = a.shape[-1]
        columns = []
        for kernel in self.kernels:
            own_b = kernel.adapters(rank // len(adapters))[1]
            rows = [
                b if owner == kernel else np.zeros(own_b.shape, b.dtype) for owner, (_, b) in adapters.items()
            ]
            columns.append(np.concatenate(rows, own_b.dims.index("rank")))
        stored_a, stored_b = self.stored(rank)
        return stored_a.tensors([a])[0], stored_b.tensors(columns)[0]


def modules(family: HfFamily, model_config: ModelConfig) -> list[PeftModule]:
    kernels: dict[tuple[str, tuple[int, ...]], list[Weight]] = {}
    for weight in weights(model_config).values():
        if weight.lora_target:
            if weight.per_expert:
                parameter = "down_proj" if weight.lora_target == DOWN else "gate_up_proj"
                name = f"{family.loaded_body}layers.{{}}.{family.experts_module}.{parameter}"
            else:
                name = family.module(weight).replace(*family.loaded_as, 1)
            kernels.setdefault((name, weight.layers), []).append(weight)
    return [PeftModule(name, tuple(parts), family.joining) for (name, _), parts in kernels.items()]


def table_modules(family: HfFamily) -> dict[str, str]:
    """What transformers calls the embeddings and the head once they are loaded, by their paths."""
    return {EMBEDDINGS: family.modules[EMBEDDINGS].replace(*family.loaded_as, 1), HEAD: "lm_head"}


def tensor_names(module: PeftModule, adapted: list[PeftModule], layer: int) -> tuple[str, str]:
    """The names of A and B in PEFT's file. `adapted` are all the modules that have an adapter."""
    name = module.name.format(layer)
    if module.per_expert:  # One wrapper for each adapted parameter, the first one innermost.
        parameters = [other for other in adapted if other.per_expert]
        wrappers_around = len(parameters) - 1 - parameters.index(module)
        name = name.rpartition(".")[0] + ".base_layer" * wrappers_around
    return f"{PREFIX}{name}.lora_A.weight", f"{PREFIX}{name}.lora_B.weight"
