import pytest

import tpu_tune
from tpu_tune.model.pipeline import Pipeline
from tpu_tune.ops import costs
from tpu_tune.sharding.hardware import parse_slice


def test_the_schedule_by_hand():
    pipeline = Pipeline(stages=2, repeats=3, microbatches=4)
    assert (pipeline.ticks, pipeline.idle_share) == (13, pytest.approx(1 / 13))
    assert pipeline.order(12) == [0, 1, 4, 5, 8, 9, 2, 3, 6, 7, 10, 11]


def test_only_a_devices_own_part_crosses_between_slices():
    pair = parse_slice("v5e-256", 2)
    within = costs.ring_seconds(pair, 512e9, 256)
    assert costs.ring_seconds(pair, 512e9, 512, 2) - within == pytest.approx(1e9 / 3.125e9, rel=1e-3)


def plan(**settings):
    return tpu_tune.plan(**{"model": "llama3.1_8b", "tpu": "v5e-8", "compile": False} | settings)


def test_seq_and_stage_are_taken_only_where_they_pay():
    usual = plan(seq_len=4096)
    assert (list(usual.mesh), usual.idle_share) == (["batch", "expert", "fsdp", "model"], 0)
    assert 0 < usual.hidden_share < 1
    assert plan(seq_len=131_072, batch_size=1).mesh["seq"] == 8
    short = plan(seq_len=256)
    assert short.mesh["stage"] > 1
    assert short.step_seconds < plan(seq_len=256, mesh="fsdp=8").step_seconds


def test_a_plan_reports_its_pipeline():
    fixed = plan(mesh="batch=2,stage=4", batch_size=16, virtual_stages=2, pipeline_microbatches=8)
    assert fixed.idle_share == pytest.approx(3 / 19)
    assert "in 19 ticks; 16% idle" in str(fixed)
    assert "--virtual-stages 2 --pipeline-microbatches 8" in fixed.command


def test_weights_do_not_travel_between_slices():
    job = {"seq_len": 2048, "batch_size": 16, "slices": 2}
    assert plan(**job).mesh["batch"] % 2 == 0
    across, within = plan(**job, mesh="fsdp=16"), plan(**job | {"tpu": "v5e-16", "slices": 1}, mesh="fsdp=16")
    assert across.step_seconds > 1.2 * within.step_seconds
    assert "--slices" not in across.command


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"tpu": "v3-8"}, "v3 slices cannot be joined"), ({"mesh": "seq=2,model=8"}, "cannot span 2 slices")],
)
def test_slices_that_cannot_be_joined(settings, message):
    with pytest.raises(tpu_tune.UserError, match=message):
        plan(slices=2, **settings)
