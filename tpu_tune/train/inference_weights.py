"""The weights of a run in progress, in the order and the layout that inference takes."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np

from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.layers.moe import SLOTS
from tpu_tune.model.variables import lay_out
from tpu_tune.model.weight import Params
from tpu_tune.sharding.layout import Layout
from tpu_tune.train.callbacks.migration import moved_experts
from tpu_tune.train.loop import Loop
from tpu_tune.train.pipeline_order import to_model_order, to_pipeline_order
from tpu_tune.train.step import Job


class InferenceWeights:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.config: ModelConfig = dataclasses.replace(job.model_config, mtp_weight=0.0)
        self.execution: Execution = dataclasses.replace(job.for_inference, pipeline=None)

    @contextlib.contextmanager
    def in_model_order(self, loop: Loop) -> Iterator[None]:
        """Inside, the loop's weights have their layers and experts in the model's order. None is copied."""
        job = self._job
        slots = np.asarray(loop.frozen[SLOTS]) if SLOTS in loop.frozen else np.zeros((0, 0), int)
        original = np.sort(slots)
        trained, loop.frozen = (
            to_model_order(job, moved_experts(job, arrays, slots, original))
            for arrays in (loop.state.weights, loop.frozen)
        )
        loop.state = loop.state._replace(weights=trained)
        yield
        trained, loop.frozen = (
            moved_experts(job, to_pipeline_order(job, arrays), original, slots)
            for arrays in (loop.state.weights, loop.frozen)
        )
        loop.state = loop.state._replace(weights=trained)

    def params(self, loop: Loop) -> Params:
        """Valid inside `in_model_order`. A pipeline's are a copy, since its stages split the layers."""
        params, arrays = loop.params, self.layout.arrays
        return {path: jax.device_put(params[path], like.sharding) for path, like in arrays.items()}

    @functools.cached_property
    def layout(self) -> Layout:
        rules, mesh = self._job.layout.rules, self._job.layout.mesh
        return lay_out(self.config, rules, mesh, self.execution.dtype, training=False)
