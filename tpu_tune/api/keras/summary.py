"""What `summary()` prints: each weight, whether it trains, and how it is sharded."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from tpu_tune.config.mesh_shape import mesh_text
from tpu_tune.console.display import byte_size
from tpu_tune.console.tables import Table
from tpu_tune.model.weight_table import parameter_count
from tpu_tune.sharding.mesh import axis_names

_ALWAYS_SHOWN = ("expand_nested", "show_trainable")


def show(
    model: Any, backbone: Any, *arguments: Any, print_fn: Callable[[str], Any] | None = None, **keywords: Any
) -> None:
    """The options that shape Keras's own table, such as `line_length`, give that table."""
    if arguments or keywords.keys() - set(_ALWAYS_SHOWN):
        keras.Model.summary(model, *arguments, print_fn=print_fn, **keywords)
    else:
        (print_fn or print)(str(_table(backbone)))


def _table(backbone: Any) -> Table:
    config, mesh = backbone.model_config, backbone.layout.mesh_shape
    variables = list(backbone.by_path.values())
    rows = [
        [v.path, " × ".join(map(str, v.shape)), v.dtype, _split_by(v, mesh), "yes" if v.trainable else "no"]
        for v in variables
    ]
    total, trainable = parameter_count(config), sum(math.prod(v.shape) for v in variables if v.trainable)
    notes = [
        "The first dimension of a decoder_block weight counts the blocks that have it.",
        f"Total params: {total:,}. Trainable params: {trainable:,} ({trainable / total:.2%}).",
        f"Weights on each device: {byte_size(sum(map(_bytes_on_a_device, variables)))}, on "
        f"{backbone.execution.target} as the mesh {mesh_text(mesh)}. Computes in {backbone.execution.dtype}.",
    ]
    if lora := config.lora:
        alpha = f"{lora.alpha:g}" + (" (rsLoRA)" if lora.use_rslora else "")
        dropout = f", dropout {lora.dropout:g}" if lora.dropout else ""
        notes.append(f"{lora.name}: rank {lora.rank}, alpha {alpha}{dropout}, on {', '.join(lora.targets)}.")
    title = (
        f"{backbone.stored.source.name}: {len(config.layers)} decoder blocks, hidden size {config.hidden:,}, "
        f"vocabulary {config.vocab:,}"
    )
    return Table(title, ["Weight", "Shape", "Type", "Split by", "Trains"], rows, notes)


def _split_by(variable: Any, mesh: dict[str, int]) -> str:
    return "+".join(axis for axes in variable.sharding.spec for axis in axis_names(axes) if mesh[axis] > 1)


def _bytes_on_a_device(variable: Any) -> int:
    bits = jax.dtypes.itemsize_bits(jnp.dtype(variable.dtype))
    return math.prod(variable.sharding.shard_shape(variable.shape)) * bits // 8
