"""Experts' adapters in PEFT's form.

In transformers, a block's experts are two parameters: `gate_up_proj` and `down_proj`. PEFT adapts each whole,
with all experts' A stacked and their B interleaved. Our gate and up have an A each, so together they make one
adapter of twice the rank, whose B is block-diagonal.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tpu_tune.families.family import Family
from tpu_tune.model.spec import BLOCK, Spec, Weight, weights

_PARAMETERS = {"gate_up_proj": ("ffw_gating", "ffw_gating_2"), "down_proj": ("ffw_linear",)}


def expert_adapters(
    family: Family, spec: Spec, read: Callable[[Weight], Iterable[np.ndarray]]
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors, and the keys that they add to adapter_config.json."""
    assert spec.lora
    table, targets = weights(spec), set(spec.lora.targets)
    adapted = [name for name, parts in _PARAMETERS.items() if spec.experts and targets.intersection(parts)]
    tensors = {}
    config: dict[str, Any] = {"target_parameters": [], "rank_pattern": {}, "alpha_pattern": {}}
    for name in adapted:
        parts = _PARAMETERS[name]
        ours = [part for part in parts if part in targets]
        a, b = (
            [list(read(table[f"{BLOCK}experts/{part}/{leaf}"])) for part in ours]
            for leaf in ("lora_a", "lora_b")
        )
        # PEFT wraps the module once for each parameter, the first one innermost.
        wrapper = family.experts_module + ".base_layer" * (len(adapted) - 1 - adapted.index(name))
        for block in range(spec.layers):
            joined_a = np.concatenate([one[block] for one in a], axis=2)
            joined_b = np.block(
                [[one[block] * (part == own) for part in parts] for own, one in zip(ours, b, strict=True)]
            )
            prefix = f"model.layers.{block}.{wrapper}"
            tensors[f"{prefix}.lora_A.weight"] = joined_a.swapaxes(1, 2).reshape(-1, joined_a.shape[1])
            tensors[f"{prefix}.lora_B.weight"] = joined_b.T.reshape(joined_b.shape[2], -1)
        config["target_parameters"].append(f"{family.experts_module}.{name}")
        if len(ours) > 1:
            config["rank_pattern"][name] = len(ours) * spec.lora.rank
            config["alpha_pattern"][name] = len(ours) * spec.lora.alpha
    return tensors, config if adapted else {}
