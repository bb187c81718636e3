import itertools

import pytest

from tpu_tune.moe import costs as experts
from tpu_tune.ops import costs
from tpu_tune.sharding.hardware import CHIPS


@pytest.mark.parametrize(
    ("count", "top_k", "devices", "tokens"), list(itertools.product((8, 128), (1, 3, 8), (2, 8), (1, 1000)))
)
def test_no_round_can_overflow_the_buffer(count, top_k, devices, tokens):
    in_a_round = -(-tokens // experts.overflow_rounds(count, top_k, devices))
    worst = devices * in_a_round * min(top_k, count // devices)
    assert worst <= experts.buffer_rows(tokens, count, top_k, devices)


def test_the_buffer_is_twice_the_mean_load_where_the_worst_is_eight_times():
    assert experts.buffer_rows(4096, 128, 8, 8) == 2 * 4096 * 8


@pytest.mark.parametrize(
    ("kind", "way"), [("TPU v5 lite", "all_to_all"), ("TPU v2", "gather"), ("cpu", "gather")]
)
def test_the_exchange(kind, way):
    assert experts.choose_exchange(kind, 8, top_k=2, devices=8) == way


def test_megablox_by_hand():
    tiles = 16384 / 256 + 31  # Each boundary between the 32 groups costs one more.
    multiplying = 2 * tiles * 256 * 1024 * 1024 / 197e12
    assert costs.grouped_seconds(CHIPS["v5e"], 16384, 32, 1024, 1024, 2) == pytest.approx(multiplying / 0.8)
    reading = 2 * (32 * 128 * (1024 + 1024) + 32 * 1024 * 1024) / 820e9
    assert costs.grouped_seconds(CHIPS["v5e"], 32, 32, 1024, 1024, 2) == pytest.approx(reading / 0.8)
