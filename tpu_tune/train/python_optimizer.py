"""Checks an optax transformation that is given in Python, and tells it from another when a run resumes."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tpu_tune.config.parsing import flag
from tpu_tune.config.settings import JobSettings
from tpu_tune.config.values import PythonOptimizer
from tpu_tune.errors import UserError
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.tuned_config import tuned_config
from tpu_tune.train import defaults
from tpu_tune.train.matrix_optimizers import OptaxOptimizer, make_optimizer
from tpu_tune.train.per_matrix import SHARED, matrix_shape, stack_shape

Settings = TypeVar("Settings", bound=JobSettings)

_LEFT_TO_IT = {"weight_decay": 0.0, "moments": "float32"}
_LEFT_TO_ITS_RATE = {"learning_rate": None, "schedule": "constant", "warmup_steps": 0}
"""Settings that a transformation takes the place of, each with the value that does nothing."""

_MOST_SHARED_VALUES = 1024
_MOST_COUPLED_MATRICES = 2048
_PROBE_STEPS = 16
_PROBE_RATE = 1e-2
_PROBE_TOLERANCE = 5e-3
"""Other hardware, and other versions of JAX and optax, round differently."""


def with_python_optimizer(settings: Settings, keywords: Collection[str]) -> Settings:
    """Turns off the settings that a transformation takes the place of, and refuses any that were given."""
    optimizer = settings.optimizer
    if not isinstance(optimizer, PythonOptimizer):
        return settings
    if optimizer.source is None:
        raise UserError(
            "The optimizer 'optax' stands for a transformation that was given in Python, which a run cannot "
            "store. Give it to finetune again, as in optimizer=optax.lion, or choose adamw, adafactor or "
            "muon."
        )
    unused: dict[str, Any] = _LEFT_TO_IT | (_LEFT_TO_ITS_RATE if optimizer.has_own_rate else {})
    for name, nothing in unused.items():
        value = getattr(settings, name)
        is_given = name in keywords or value != getattr(JobSettings, name)
        if is_given and value not in (nothing, None):
            fix = "Drop it, and set that in the transformation."
            if name in _LEFT_TO_ITS_RATE:
                fix = "Drop it, or give a function of the rate, as in optimizer=lambda rate: optax.sgd(rate)."
            raise UserError(f"{flag(name)} has no effect on this optax transformation. {fix}")
    return dataclasses.replace(settings, **unused)


def checked_optimizer(settings: JobSettings, model_config: ModelConfig) -> OptaxOptimizer | None:
    """The settings' transformation, if they have one, once it is known to work on this model's weights."""
    if not isinstance(settings.optimizer, PythonOptimizer):
        return None
    settings = defaults.with_method(settings, model_config)
    optimizer = make_optimizer(settings, tuned_config(model_config, settings))
    assert isinstance(optimizer, OptaxOptimizer) and isinstance(settings.optimizer, PythonOptimizer)
    try:
        stacks = optimizer.stacks
    except Exception as error:  # It is the user's code.
        raise _failure(error, optimizer) from error
    if not (settings.optimizer.has_own_rate or stacks.takes_learning_rate):
        raise UserError(
            "The updates of --optimizer do not depend on the learning rate that it is given. Pass that on to "
            "optax, without inject_hyperparams, or give the transformation itself."
        )
    if any(key.owner == SHARED and leaf.size > _MOST_SHARED_VALUES for key, leaf in stacks.leaves.items()):
        raise UserError(
            "The state of --optimizer is not kept by weight, so it cannot be sharded. Drop optax.flatten."
        )
    count = matrix_count(optimizer)
    if stacks.is_coupled and count > _MOST_COUPLED_MATRICES:
        raise UserError(
            f"--optimizer couples the weights, as a global norm does, so each of the {count:,} matrices "
            f"would be compiled apart, and at most {_MOST_COUPLED_MATRICES:,} can be. Leave out that part: "
            "--max-grad-norm clips by the global norm."
        )
    return optimizer


def matrix_count(optimizer: OptaxOptimizer) -> int:
    return sum(math.prod(stack_shape(weight)) for weight in optimizer.weights)


def fingerprint(optimizer: OptaxOptimizer) -> list[float]:
    """The mean update of each of a few steps on made-up gradients. A run stores it in place of the code.

    The gradients are positive and vary in size, and the weights are large, so that the decay rates, any
    clipping and the weight decay all show.
    """
    shapes = {weight.path: (3, 4)[: len(matrix_shape(weight))] for weight in optimizer.weights}

    def step(carry: Any, number: jax.Array) -> tuple[Any, jax.Array]:
        weights, state = carry
        gradients = {}
        for path, shape in shapes.items():
            places = jnp.arange(math.prod(shape)).reshape(shape)
            gradients[path] = 10 ** (2 * jnp.cos(number / 3) - 1) * (1.1 + jnp.sin(places**2 + number))
        updates, state = optimizer(jnp.float32(_PROBE_RATE)).update(gradients, state, weights)
        mean = optax.tree.sum(updates) / optax.tree.size(updates)
        return (optax.apply_updates(weights, updates), state), mean

    @jax.jit
    def mean_updates() -> jax.Array:
        weights = {path: jnp.full(shape, 10, jnp.float32) for path, shape in shapes.items()}
        state = optimizer(jnp.float32(_PROBE_RATE)).init(weights)
        return jax.lax.scan(step, (weights, state), jnp.arange(_PROBE_STEPS))[1]

    try:
        with jax.default_matmul_precision("highest"):
            means = np.nan_to_num(np.asarray(mean_updates()))
    except Exception as error:
        raise _failure(error, optimizer) from error
    if means.any() and (means >= 0).all():
        raise UserError(
            "The updates of --optimizer point up the gradient, and would raise the loss. End its chain with "
            "optax.scale_by_learning_rate."
        )
    return [float(f"{mean:.5g}") for mean in means]


def is_same_optimizer(before: Sequence[float], now: Sequence[float]) -> bool:
    return np.allclose(before, now, rtol=_PROBE_TOLERANCE, atol=0)


def _failure(error: Exception, optimizer: OptaxOptimizer) -> UserError:
    cause = str(error).partition("\n")[0][:300]
    return UserError(
        f"--optimizer failed with {type(error).__name__}: {cause.rstrip('.')}. It must be an optax "
        "transformation, or a function from the learning rate to one. Its update gets the gradients, its "
        f"state and the weights alone, as dicts by paths such as {optimizer.weights[-1].path}."
    )
