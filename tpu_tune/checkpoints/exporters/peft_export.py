"""Writes adapters in PEFT's format."""

import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from tpu_tune.checkpoints.exporters.hf_export import Read
from tpu_tune.checkpoints.formats import peft_modules, safetensors_files
from tpu_tune.checkpoints.formats.peft_modules import Module
from tpu_tune.checkpoints.sources.location import ADAPTER_CONFIG
from tpu_tune.families.common.hf import HfFamily
from tpu_tune.model.config import ModelConfig
from tpu_tune.storage.files import write_json

ADAPTER_FILE = "adapter_model.safetensors"
BASE_FOLDER = "base"


def write_adapter(
    folder: Path,
    family: HfFamily,
    model_config: ModelConfig,
    read: Read,
    dtype: str,
    base: tuple[str, str | None],
) -> None:
    """`base` is the name and revision of the model that the adapters go on."""
    assert model_config.lora
    lora, every = model_config.lora, peft_modules.modules(family, model_config)
    ours = {m: kernels for m in every if (kernels := [k for k in m.kernels if lora.adapts(k)])}
    tensors = {}
    for module, kernels in ours.items():
        pairs = (zip(*map(read, kernel.adapters(lora.rank)), strict=True) for kernel in kernels)
        for block, *adapters in zip(module.layers, *pairs, strict=True):
            joined = module.joined(dict(zip(kernels, adapters, strict=True)))
            for leaf, tensor in zip(("lora_a", "lora_b"), joined, strict=True):
                tensors[peft_modules.tensor_name(module, list(ours), block, leaf)] = tensor.astype(
                    jnp.dtype(dtype)
                )
    safetensors_files.write_file(folder / ADAPTER_FILE, tensors)

    alpha = float(model_config.lora.alpha)
    alpha = int(alpha) if alpha.is_integer() else alpha
    wider = {_short(module, every): len(kernels) for module, kernels in ours.items() if len(kernels) > 1}
    plain = sorted(_short(module, every) for module in ours if not module.per_expert)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base[0],
        "revision": base[1],
        "r": model_config.lora.rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: count * model_config.lora.rank for name, count in wider.items()},
        "alpha_pattern": {name: count * alpha for name, count in wider.items()},
        "lora_dropout": 0.0,
        "bias": "none",
        # A vision tower has modules of the same names.
        "target_modules": rf"{re.escape(family.loaded_as[1])}.*\.({'|'.join(plain)})"
        if family.carried
        else plain,
        "inference_mode": True,
    }
    if banks := [module.name.partition("{}.")[2] for module in ours if module.per_expert]:
        config["target_parameters"] = banks
    write_json(folder / ADAPTER_CONFIG, config)


def _short(module: Module, every: list[Module]) -> str:
    """The end of the module's name that tells it from the others."""
    last = module.name.rpartition(".")[2]
    return (
        last
        if sum(other.name.endswith(f".{last}") for other in every) == 1
        else module.name.partition("{}.")[2]
    )
