"""The cost model against figures that the TPU compiler gave. `benchmarks/cost_model.py` prints them anew."""

import pytest

from benchmarks import cases, cost_model

# GiB and seconds for the first of `cases.UNSEEN`.
COMPILED = [
    (7.44, 1.390),
    (8.61, 0.748),
    (7.27, 0.549),
    (33.19, 0.490),
    (4.11, 0.336),
    (3.09, 0.745),
    (3.88, 0.448),
    (6.03, 0.987),
    (8.17, 0.351),
    (25.46, 0.405),
    (18.01, 1.634),
    (3.00, 0.220),
]


@pytest.mark.parametrize(("settings", "compiled"), list(zip(cases.UNSEEN, COMPILED, strict=False)))
def test_memory_is_within_15_percent_and_time_within_20(settings, compiled):
    (candidate,) = cost_model.candidates(settings)
    assert candidate.memory.peak / 2**30 == pytest.approx(compiled[0], rel=0.15)
    assert candidate.price.seconds == pytest.approx(compiled[1], rel=0.2)
