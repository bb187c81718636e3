import functools

import jax
import numpy as np
import optax
import pytest

from tpu_tune.checkpoints.runs.state import TrainState
from tpu_tune.model.weight import Role, Weight
from tpu_tune.train.optimizer import AdamW, learning_rates


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("cosine", [0.775, 0.325, 0.1]),
        ("linear", [0.7, 0.4, 0.1]),
        ("exponential", [0.46416, 0.21544, 0.1]),
        ("constant", [1, 1, 1]),
    ],
)
def test_schedules_by_hand(schedule, after_warmup):
    np.testing.assert_allclose(learning_rates(schedule, 1.0, 2, 5), [0.5, 1, *after_warmup], rtol=1e-4)
    assert learning_rates(schedule, 0.5, 0, 1).tolist() == [0.5]


def test_adamw_by_hand_with_clipping_and_no_decay_on_norms_or_biases():
    roles = {"a/kernel": Role.PROJECTION, "a/bias": Role.BIAS, "norm/scale": Role.SCALE}
    paths, decays = tuple(roles), {path: Weight.of(path, role).decays for path, role in roles.items()}
    zeros = dict.fromkeys(paths, np.float32(0))
    state = TrainState(np.int32(0), dict.fromkeys(paths, np.float32(2)), zeros, zeros)
    weights, mu, nu = np.full(3, 2.0), 0, 0
    for step, gradient in enumerate(np.array([[3, 4, 0], [0.1, -0.2, 0.3]], "f"), start=1):
        state = jax.jit(functools.partial(AdamW(0.5, 1.0, "float32").update, decays=decays))(
            state, dict(zip(paths, gradient, strict=True)), 0.1
        )
        clipped = gradient / max(1, np.linalg.norm(gradient))
        mu, nu = 0.9 * mu + 0.1 * clipped, 0.999 * nu + 0.001 * clipped**2
        direction = mu / (1 - 0.9**step) / (np.sqrt(nu / (1 - 0.999**step)) + 1e-8)
        weights = weights - 0.1 * (direction + np.array([0.5, 0, 0]) * weights)
    np.testing.assert_allclose([state.weights[path] for path in paths], weights, rtol=1e-5)


def test_bfloat16_moments_keep_learning():
    """Over far more steps than bfloat16 has bits for, while the gradients shrink by orders of magnitude."""
    inputs = np.random.default_rng(0).normal(size=(600, 16, 32)).astype("f")

    def loss_of(weights, x):
        return optax.softmax_cross_entropy_with_integer_labels(x @ weights["kernel"], classes).mean()

    def losses(moments):
        def step(state, x):
            loss, gradients = jax.value_and_grad(loss_of)(state.weights, x)
            return AdamW(0.01, 1.0, moments).update(
                state, gradients, 1e-3, dict.fromkeys(gradients, True)
            ), loss

        zeros = {"kernel": jax.numpy.zeros((32, 16), moments)}
        state = TrainState(np.int32(0), {"kernel": np.zeros((32, 16), "f")}, zeros, zeros)
        return jax.lax.scan(step, state, 3 * inputs[0] + inputs)[1].reshape(6, 100).mean(axis=1)

    classes = np.arange(16)
    float32, bfloat16 = losses("float32"), losses("bfloat16")
    assert (bfloat16[1:] < 0.6 * bfloat16[:-1]).all()
    assert (bfloat16[1:] < float32[:-1]).all(), "more than 100 steps behind float32 moments"
