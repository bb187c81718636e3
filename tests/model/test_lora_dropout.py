"""The masks of LoRA dropout: their rate, their independence, and what they depend on."""

import itertools

import jax
import numpy as np
import pytest

from tpu_tune.model import lora_dropout

TOKENS = np.random.default_rng(0).integers(0, 300, (8, 64)).astype(np.int32)
RATE = 0.3


@jax.jit(static_argnames=("seed", "module"))
def masked(tokens=TOKENS, seed=0, step=0, layer=0, module="attention/query"):
    seeds = lora_dropout.token_seeds(lora_dropout.step_key(seed, step), tokens)
    ones = np.ones((8, 4, 64, 32), np.float32)
    return lora_dropout.dropout(ones, RATE, seeds.reshape(8, 64), jax.numpy.asarray(layer), module)


def assert_independent(one, other):
    """Five standard deviations."""
    assert abs(np.corrcoef(np.ravel(one), np.ravel(other))[0, 1]) < 5 / np.sqrt(np.size(one))


def test_the_rate_is_met_and_the_mean_is_kept():
    values = np.asarray(masked())
    np.testing.assert_allclose(np.unique(values), [0, 1 / (1 - RATE)], rtol=1e-6)
    assert np.mean(values == 0) == pytest.approx(RATE, abs=0.008)
    for axis, size in enumerate(values.shape):
        assert_independent(values.take(range(size - 1), axis), values.take(range(1, size), axis))


def test_each_seed_step_layer_and_module_has_its_own_mask():
    changes = ({}, {"seed": 2**32 - 1}, {"step": 1}, {"layer": 1}, {"module": "attention/key"})
    for one, other in itertools.combinations([masked(**change) for change in changes], 2):
        assert_independent(one, other)


def test_a_row_keeps_its_mask_in_any_place_and_any_microbatch():
    order = np.random.default_rng(1).permutation(8)
    np.testing.assert_array_equal(masked(TOKENS[order].reshape(2, 4, 64)), np.asarray(masked())[order])


def test_equal_rows_have_different_masks():
    values = np.asarray(masked(TOKENS[[0] * 8]))
    assert_independent(values[:-1], values[1:])
