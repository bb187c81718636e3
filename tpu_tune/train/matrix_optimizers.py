"""Adafactor, Muon, and any optax transformation that is given in Python."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import optax

from tpu_tune.checkpoints.runs.state import OptimizerState, TrainState
from tpu_tune.config.settings import JobSettings
from tpu_tune.config.values import PythonOptimizer
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Params, Role, Weight
from tpu_tune.model.weight_table import trained_paths, weights
from tpu_tune.train.optimizer import AdamW
from tpu_tune.train.per_matrix import PerMatrix, per_matrix

NEWTON_SCHULZ_STEPS = 5


@dataclass(frozen=True)
class MatrixOptimizer(abc.ABC):
    """Clips the gradients by their global norm, and then runs a transformation on each matrix."""

    weights: tuple[Weight, ...]
    """Those that have a gradient."""
    max_grad_norm: float

    @abc.abstractmethod
    def __call__(self, learning_rate: Any) -> optax.GradientTransformation:
        """The transformation of a step that has this rate."""

    @property
    def stacks(self) -> PerMatrix:
        return per_matrix(self, self.weights)

    def initial_state(self, trained: Params, like: Any) -> OptimizerState:
        shardings = jax.tree.map(lambda array: array.sharding, like)
        return jax.jit(self.stacks.init, out_shardings=shardings)(trained)

    def update(
        self, state: TrainState, gradients: Params, learning_rate: jax.Array, decays: Mapping[str, bool]
    ) -> TrainState:
        """As `AdamW.update`. Its own `weights` tell it what `decays` does."""
        assert state.optimizer is not None
        if self.max_grad_norm:
            gradients, _ = optax.clip_by_global_norm(self.max_grad_norm).update(gradients, optax.EmptyState())
        updates, new = self.stacks.update(gradients, state.optimizer, state.weights, learning_rate)
        updated = optax.apply_updates({path: state.weights[path] for path in updates}, updates)
        return state._replace(step=state.step + 1, weights={**state.weights, **updated}, optimizer=new)

    def _decay(self, rate: float) -> optax.GradientTransformation:
        """Decoupled weight decay, as in AdamW."""
        return optax.add_decayed_weights(rate, mask={weight.path: weight.decays for weight in self.weights})


@dataclass(frozen=True)
class Adafactor(MatrixOptimizer):
    """Shazeer and Stern, arXiv 1804.04235, as transformers' Trainer sets it up.

    It has no momentum, and its steps are absolute: a step relative to a weight's size would never move
    LoRA's B from zero.
    """

    weight_decay: float

    def __call__(self, learning_rate: Any) -> optax.GradientTransformation:
        return optax.chain(
            optax.scale_by_factored_rms(),
            optax.clip_by_block_rms(1.0),
            self._decay(self.weight_decay),
            optax.scale_by_learning_rate(learning_rate),
        )


@dataclass(frozen=True)
class Muon(MatrixOptimizer):
    """Orthogonalized momentum for the layers' projections and their adapters, and Adam for all else.

    Its updates are scaled to the size of AdamW's, so one learning rate serves both (arXiv 2502.16982).
    """

    weight_decay: float
    moments: str
    """The dtype in which the momentum is stored."""

    @staticmethod
    def orthogonalizes(weight: Weight) -> bool:
        return weight.role in (Role.PROJECTION, Role.LORA_A, Role.LORA_B)

    def __call__(self, learning_rate: Any) -> optax.GradientTransformation:
        axes = optax.contrib.MuonDimensionNumbers(reduction_axis=0, output_axis=1)
        # At a rate of -1 it gives the bare direction. Its own decay could not spare Adam's norms and biases.
        direction = optax.contrib.muon(
            learning_rate=-1.0,
            ns_steps=NEWTON_SCHULZ_STEPS,
            mu_dtype=self.moments,
            consistent_rms=0.2,
            muon_weight_dimension_numbers={
                weight.path: axes if self.orthogonalizes(weight) else None for weight in self.weights
            },
        )
        return optax.chain(
            direction, self._decay(self.weight_decay), optax.scale_by_learning_rate(learning_rate)
        )


@dataclass(frozen=True)
class OptaxOptimizer(MatrixOptimizer):
    source: Any
    """A transformation, or a function from a step's learning rate to one."""

    def __call__(self, learning_rate: Any) -> optax.GradientTransformation:
        return self.source if hasattr(self.source, "init") else self.source(learning_rate)


def make_optimizer(settings: JobSettings, model_config: ModelConfig) -> AdamW | MatrixOptimizer:
    """`model_config` has the settings' adapters already."""
    s, table = settings, weights(model_config)
    if s.optimizer == "adamw":
        return AdamW(s.weight_decay, s.max_grad_norm, s.moments)
    trained = (table[path] for path in trained_paths(model_config))
    with_gradient = tuple(weight for weight in trained if not weight.is_buffer)
    if isinstance(s.optimizer, PythonOptimizer):
        return OptaxOptimizer(with_gradient, s.max_grad_norm, s.optimizer.source)
    if s.optimizer == "muon":
        return Muon(with_gradient, s.max_grad_norm, s.weight_decay, s.moments)
    return Adafactor(with_gradient, s.max_grad_norm, s.weight_decay)
