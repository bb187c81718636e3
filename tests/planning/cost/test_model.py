"""The cost model against figures that the TPU compiler gave. `benchmarks/cost_model.py` prints them anew."""

import pytest

from benchmarks import cases, cost_model
from tpu_tune.planning.cost import communication

# GiB and seconds for `cases.UNSEEN`, compiled with gathers fused into the matmuls on every chip from v4 on.
COMPILED = [
    (7.44, 1.390),
    (8.45, 0.715),
    (7.27, 0.549),
    (33.57, 0.493),
    (3.61, 0.312),
    (3.09, 0.754),
    (3.88, 0.447),
    (6.03, 0.987),
    (8.16, 0.350),
    (25.51, 0.403),
    (14.26, 1.516),
    (2.62, 0.190),
    (1.28, 0.314),
    (1.11, 0.260),
    (4.39, 0.206),
    (2.40, 0.135),
    (7.24, 3.438),
]


@pytest.mark.parametrize(("settings", "compiled"), list(zip(cases.UNSEEN, COMPILED, strict=True)))
def test_memory_is_within_15_percent_and_time_within_20(monkeypatch, settings, compiled):
    if settings.tpu.startswith(("v5p", "v6e")) and "fsdp" in settings.mesh:  # Runs do without that fusion.
        (unfused,) = cost_model.candidates(settings)
        assert unfused.price.seconds > compiled[1]
        monkeypatch.setattr(communication, "hides_gathers", lambda _: True)
    (candidate,) = cost_model.candidates(settings)
    assert candidate.memory.peak / 2**30 == pytest.approx(compiled[0], rel=0.15)
    assert candidate.price.seconds == pytest.approx(compiled[1], rel=0.2)
