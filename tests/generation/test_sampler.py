import jax
import numpy as np
import pytest
import scipy.stats

from tpu_tune.config.sampling import SamplingSettings
from tpu_tune.generation.sampler import Sampler, sample

VOCAB, DRAWS = 600, 20_000
"""More than two blocks, the last of them partly filled."""
LOGITS = np.random.default_rng(0).normal(0, 2, VOCAB).astype("f")
SEEN = np.arange(VOCAB) % 3 == 0


def exact_distribution(s):
    """By sorting, in the order of transformers' processors."""
    penalized = np.where(LOGITS < 0, LOGITS * s.repetition_penalty, LOGITS / s.repetition_penalty)
    chances = np.exp(np.where(SEEN, penalized, LOGITS).astype(float) / s.temperature)
    ranked = np.argsort(-chances)
    chances[ranked[s.top_k or VOCAB :]] = 0
    before = np.cumsum(chances[ranked]) - chances[ranked]
    chances[ranked[before >= s.top_p * chances.sum()]] = 0
    chances[chances < s.min_p * chances.max()] = 0
    return chances / chances.sum()


def drawn(settings, varying=0, draws=DRAWS):
    indices = np.zeros((draws, 3), np.int32)
    indices[:, varying] = np.arange(draws)
    rows = np.tile(LOGITS, (draws, 1)), indices, np.tile(SEEN, (draws, 1))
    return np.asarray(jax.jit(sample)(Sampler.of(settings), *rows))


@pytest.mark.parametrize(
    ("settings", "varying"),
    [
        ({}, 0),
        ({"temperature": 0.6}, 1),
        ({"top_k": 7}, 2),
        ({"top_p": 0.6}, 0),
        ({"min_p": 0.05}, 1),
        ({"repetition_penalty": 1.5}, 2),
        ({"temperature": 1.7, "top_k": 90, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.2}, 0),
    ],
    ids=str,
)
def test_frequencies_pass_a_chi_square_test(optimized, settings, varying):
    """Over the prompt's index, the sample's or the token's. Rare tokens are counted together."""
    settings = SamplingSettings(**{"temperature": 1.0} | settings)
    expected = DRAWS * exact_distribution(settings)
    counts = np.bincount(drawn(settings, varying), minlength=VOCAB)
    assert not counts[expected == 0].any()
    bins = np.where(expected >= 10, np.arange(VOCAB), VOCAB)
    counts, expected = (np.bincount(bins, weights) for weights in (counts, expected))
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1e-30},
        *({"temperature": 9.0} | s for s in ({"top_k": 1}, {"top_p": 1e-40}, {"min_p": 1})),
    ],
    ids=str,
)
def test_the_narrowest_settings_take_the_likeliest_token(settings):
    assert set(drawn(SamplingSettings(**settings), draws=50)) == {LOGITS.argmax()}
