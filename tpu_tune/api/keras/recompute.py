"""Chooses gradient checkpointing and the experts' exchange for a Keras model, as `finetune` would."""

import dataclasses
import math

from tpu_tune.api.auto_config import slice_of
from tpu_tune.config.settings import JobSettings
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.variables import lay_out
from tpu_tune.planning import choices, search
from tpu_tune.sharding.hardware import Slice
from tpu_tune.sharding.layout import Layout
from tpu_tune.sharding.mesh import row_shards


def slice_under(execution: Execution) -> Slice:
    return slice_of(execution.target, list(execution.mesh.devices.flat))


def mesh_without_stages(execution: Execution) -> dict[str, int]:
    """Keras's step has no pipeline, so `stage` works as `fsdp` does."""
    mesh = dict(execution.mesh.shape)
    return mesh | {"stage": 1, "fsdp": mesh["fsdp"] * mesh["stage"]}


def for_training(
    config: ModelConfig, execution: Execution, layout: Layout, rows: int, seq_len: int
) -> Execution:
    """The fastest way to run a step of this size that fits in memory, or else the smallest."""
    mesh, tpu = mesh_without_stages(execution), slice_under(execution)
    rows = math.ceil(rows / row_shards(mesh)) * row_shards(mesh)
    given = JobSettings(model="", seq_len=seq_len, batch_size=rows, microbatch_size=rows)
    given = dataclasses.replace(given, dtype=execution.dtype)  # type: ignore[arg-type]
    layout = lay_out(config, layout.rules, layout.mesh, execution.dtype, training=False)
    ways = choices.on_mesh(given, mesh, tpu, config, rows)
    best = search.best_first(list(search.candidates_on(mesh, given, config, tpu, layout, ways)))[0].chosen
    chosen = {name: best[name] for name in ("recompute", "exchange", "exchange_chunks") if name in best}
    return dataclasses.replace(execution, **chosen)
