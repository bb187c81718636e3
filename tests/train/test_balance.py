"""The balance loss in one step, against NumPy. Nothing is a target here, so it gives the whole gradient."""

import jax
import numpy as np
import pytest

from tests.support import data, models, reference
from tpu_tune.api.auto_config import AutoConfig
from tpu_tune.checkpoints.loading import load_weights
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import JobSettings
from tpu_tune.model.layers.moe import ROUTER
from tpu_tune.model.weight_table import EMBEDDINGS

ROWS = models.random_examples(8)
BEFORE = np.array([[40, 0, 3, 9, 21, 1, 6, 0], [2, 2, 30, 5, 0, 11, 10, 20]], np.int32)
"""The load of a step of 40 tokens."""


@pytest.fixture(scope="module")
def step(mixtral):
    stored = open_model(str(mixtral))
    given = parse(JobSettings, {"model": mixtral, "seq_len": 32, "batch_size": 8, "method": "full"})
    job = AutoConfig(given, stored.model_config, jax.devices()[:1]).job
    compiled = job.compile()

    def step(load=None, packing=True, embedding_factor=1):
        weights = load_weights(stored, job.model_config, job.trained)
        weights[EMBEDDINGS] *= embedding_factor
        state = job.initial_state(weights)
        if load is not None:
            state = state._replace(expert_load=jax.device_put(load.copy(), state.expert_load.sharding))
        batch = data.corpus(ROWS).batches(32, 8, packing=packing).batch(0)
        batch.targets[:] = -100
        return compiled.run(state, {}, job.put(batch), np.float32(0.01))

    return step


def probabilities(config, tensors):
    """(layers, tokens, experts), with each example run alone."""
    examples = [[] for _ in ROWS]
    for row, routed in zip(ROWS, examples, strict=True):
        reference.logits(config, tensors, row["input_ids"], routed)
    return np.concatenate(examples, axis=1)


def by_hand(chances, load):
    shares = load / (load.sum(axis=1, keepdims=True) / 2)
    return np.mean(8 * np.sum(shares * chances.mean(axis=1), axis=1))


@pytest.mark.parametrize("packing", [True, False])
def test_the_gradient_takes_the_load_before_and_the_metric_the_steps_own(step, mixtral, packing):
    state, metrics = step(BEFORE, packing)
    config, tensors = reference.read_model(mixtral)
    chances = probabilities(config, tensors)
    load = np.sum(chances >= np.sort(chances)[..., [-2]], axis=1)
    np.testing.assert_array_equal(state.expert_load, load)
    assert metrics["balance_loss"] == pytest.approx(by_hand(chances, load), abs=1e-5)

    assert metrics["grad_norm"] < 1, "the gradient was clipped"
    for layer in range(2):
        name = f"model.layers.{layer}.block_sparse_moe.gate.weight"
        direction = np.random.default_rng(1).normal(size=tensors[name].shape)
        up, down = (
            0.02 * by_hand(probabilities(config, tensors | {name: tensors[name] + e * direction}), BEFORE)
            for e in (1e-7, -1e-7)
        )
        gradient = state.mu[ROUTER][layer] / 0.1
        assert np.sum(gradient * direction.T) == pytest.approx((up - down) / 2e-7, rel=1e-3)


def test_the_first_step_only_measures_the_load(step):
    state, metrics = step()
    assert metrics["grad_norm"] == 0
    assert np.sum(state.expert_load, axis=1).tolist() == [2 * sum(len(row["input_ids"]) for row in ROWS)] * 2


def test_a_skipped_step_keeps_the_load_before_it(step):
    state, metrics = step(BEFORE, embedding_factor=np.nan)
    assert np.isnan(metrics["grad_norm"])
    np.testing.assert_array_equal(state.expert_load, BEFORE)
