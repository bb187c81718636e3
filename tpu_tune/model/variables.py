"""The decoder's weights as a layout sees them."""

from collections.abc import Iterable, Mapping

import keras

from tpu_tune.errors import UserError
from tpu_tune.model.config import (
    BLOCK,
    MTP,
    MTP_JOIN,
    ROUTER_BIAS,
    ModelConfig,
    Weight,
    quantized_paths,
    weights,
)
from tpu_tune.ops.quantized import SCALES, block_size
from tpu_tune.sharding.division import check_axis
from tpu_tune.sharding.placement import Layout, Variable
from tpu_tune.sharding.resolve import resolve
from tpu_tune.sharding.rules import Rules


def trained_paths(config: ModelConfig) -> list[str]:
    """Everything, or with adapters those, the routers' bias and the multi-token block."""
    return [
        path
        for path, weight in weights(config).items()
        if weight.is_adapter or path == ROUTER_BIAS or path.startswith(MTP) or not config.lora
    ]


def lay_out(
    config: ModelConfig, rules: Rules, mesh: keras.distribution.DeviceMesh, dtype: str, *, training: bool
) -> Layout:
    """Places every weight. Adapters, and all that is trained, are float32; the rest has `dtype`."""
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    if config.experts:
        config.experts.check_axis(sizes["expert"])
    if is_pipelined := training and sizes["stage"] > 1:
        check_axis("stage", sizes["stage"], config.layers, "layers")
    wide = trained_paths(config) if training or config.lora else [ROUTER_BIAS]
    layout = resolve(rules, mesh, list(_variables(config, dtype, wide)), is_pipelined=is_pipelined)
    if sizes["expert"] > 1:
        table = weights(config)
        for p in layout.placements:
            if p.variable.path in table and table[p.variable.path].is_bank and p.axes[1] != "expert":
                raise UserError(
                    f"The mesh has an expert axis, but layout {rules.name} does not split the experts of "
                    f"{p.variable.path} over it, so they would move on every step. "
                    "Put expert first in its rule."
                )
    return layout


def _variables(config: ModelConfig, dtype: str, wide: Iterable[str]) -> Iterable[Variable]:
    table, quantized = weights(config), quantized_paths(config)
    for path, weight in table.items():
        follows: tuple[str, tuple[int | None, ...]] | None = None
        if weight.is_adapter:
            kernel = table[f"{weight.layer}/kernel"]
            shared = (None if dim == "rank" else 1 + kernel.dims.index(dim) for dim in weight.dims)
            follows = (kernel.path, (0, *shared))
        elif path.startswith(MTP) and weight.inputs:
            follows = _twin(weight, table)
        shape = (config.layers, *weight.shape) if weight.stacked else weight.shape
        if path in quantized:
            yield Variable(path, shape, str(config.quantize), stacked=True)
            blocks = (*shape[:-2], shape[-2] // block_size(shape[-2]), shape[-1])
            yield Variable(path + SCALES, blocks, "bfloat16", True, (path, tuple(range(len(shape)))))
        else:
            yield Variable(path, shape, "float32" if path in wide else dtype, weight.stacked, follows)


def _twin(weight: Weight, table: Mapping[str, Weight]) -> tuple[str, tuple[int | None, ...]]:
    """The multi-token block's kernels are split as the other blocks' are, whatever the layout calls those."""
    name = "ffw_gating/kernel" if weight.path == MTP_JOIN else weight.path.removeprefix(MTP)
    twin = table.get(BLOCK + name) or table[f"{BLOCK}experts/{name}"]
    dims = ["ffw" if dim == "joined" else dim for dim in weight.dims]
    return twin.path, tuple(1 + twin.dims.index(dim) if dim in twin.dims else None for dim in dims)
