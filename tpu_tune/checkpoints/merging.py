"""Reads a tuned model's weights on the host, rounded to a dtype and with LoRA adapters merged."""

from collections.abc import Iterable

import numpy as np

from tpu_tune.checkpoints import rounding
from tpu_tune.checkpoints.runs.checkpoints import Checkpoint
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.model import dora, lora
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import TABLES


def read_rounded(stored: StoredModel, weight: Weight, dtype: str) -> Iterable[np.ndarray]:
    """A weight, layer by layer. If fully tuned, it is rounded to `dtype` so that small updates survive."""
    layers = stored.read(weight)
    if not stored.tuned or dtype == "float32" or weight.stays_float32:
        return layers
    return _rounded(layers, stored.tuned.computed_in, dtype, weight)


def _rounded(
    layers: Iterable[np.ndarray], computed_in: str | None, dtype: str, weight: Weight
) -> Iterable[np.ndarray]:
    if computed_in == dtype:
        # Every step rounded these to nearest, so that is the model that was trained and evaluated.
        return (layer.astype(dtype) for layer in layers)
    return rounding.stochastically(layers, dtype, weight.path)


def read_merged(stored: StoredModel, weight: Weight, dtype: str) -> Iterable[np.ndarray]:
    """As `read_rounded`, but a kernel with an adapter becomes `W + scale * A @ B`, at DoRA's magnitudes."""
    if weight.path in TABLES.values() and stored.token_tables.is_changed(weight):
        computed_in = stored.adapters.computed_in if isinstance(stored.adapters, Checkpoint) else None
        return _rounded([stored.token_tables.merged(weight)], computed_in, dtype, weight)
    kernels = read_rounded(stored, weight, dtype)
    adapters = stored.model_config.lora
    if not (adapters and adapters.adapts(weight)):
        return kernels
    a, b = map(stored.read, weight.adapters(adapters.rank))
    merged = (lora.merged(weight, *parts, scale=adapters.scale) for parts in zip(kernels, a, b, strict=True))
    if adapters.use_dora:
        magnitudes = stored.read(weight.magnitude())
        merged = (dora.rescaled(weight, *parts) for parts in zip(merged, magnitudes, strict=True))
    return rounding.stochastically(merged, dtype, f"{weight.prefix}/{weight.module}/merged")
