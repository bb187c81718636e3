"""The real TPU compiler."""

import math
import re

import pytest

import tpu_tune
from benchmarks import pods
from benchmarks.precision import COMPILED
from tests.support import models
from tpu_tune.planning.hlo import parse_module

pytestmark = pytest.mark.libtpu

SMALL = models.LLAMA | {"hidden_size": 256, "head_dim": 64, "intermediate_size": 4096}
GEMMA = {"model": "gemma_7b_en", "tpu": "v5e-8", "batch_size": 8, "mesh": "fsdp=8"}
QV = {"lora_rank": 4, "lora_targets": "query,value"}


@pytest.fixture(autouse=True)
def users_flags(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")


def plan_and_hlo(tmp_path, **settings):
    plan = tpu_tune.plan(**settings, save_hlo=tmp_path / "step.hlo")
    print(plan)
    assert (plan.fits, plan.compiled) == (True, True), plan
    return plan, (tmp_path / "step.hlo").read_text()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("tpu", "mesh", "more"),
    [
        ("v5e-1", "batch=1", QV),
        slow("v2-8", "fsdp=8", {}),
        slow("v3-8", "model=8", {"method": "full"}),
        slow("v4-8", "fsdp=4", {"dtype": "float32"}),
        slow("v5p-8", "fsdp=2,model=2", {}),
        slow("v6e-8", "batch=2,fsdp=4", {"method": "full"}),
        slow("v7x", "fsdp=8", {}),
        slow("v5e-8", "fsdp=4,model=2", {"method": "full", "matmul": "int8", "mtp_weight": 0.3}),
        slow("v7x", "fsdp=8", {"method": "full", "matmul": "fp8"}),
        slow("v3-8", "fsdp=8", {"quantize": "int4"}),
    ],
)
def test_every_generation_accepts_the_step(tmp_path, monkeypatch, tpu, mesh, more):
    monkeypatch.setenv("TPU_CHIPS_PER_HOST_BOUNDS", "2,4,1")  # As on a TPU VM of another kind.
    model = models.write_config(tmp_path / "model", SMALL)
    fixed = {"seq_len": 200, "batch_size": 8, "microbatch_size": 8, "recompute": "ffw"}
    _, hlo = plan_and_hlo(tmp_path, model=model, tpu=tpu, mesh=mesh, **fixed, **more)
    assert bool(re.search(r"%splash_mha_fwd.*tpu_custom_call", hlo)) == (tpu != "v2-8")


@pytest.mark.slow
def test_gemma_7b_takes_half_of_stocks_time(tmp_path):
    plan, _ = plan_and_hlo(tmp_path, **GEMMA, **QV, seq_len=2048, recompute="projections")
    assert 0.37 < plan.step_seconds <= 0.58


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        QV | {"seq_len": 4096, "recompute": "ffw"},
        QV | {"seq_len": 16384, "recompute": "full"},
        {"seq_len": 2048, "recompute": "full", "method": "full", "moments": "bfloat16"},
    ],
)
def test_gemma_7b_fits_where_stock_does_not(tmp_path, settings):
    plan, hlo = plan_and_hlo(tmp_path, **GEMMA, **settings)
    assert plan.peak_hbm_gib < 15.75
    assert "splash_mha_fwd" in hlo


@pytest.mark.slow
@pytest.mark.parametrize(("model", "seq_len"), [("gemma2_2b_en", 8192), ("gemma3_4b_text", 4096)])
def test_mixed_windows_compile_to_two_kernels_that_the_cost_model_prices(tmp_path, model, seq_len):
    job = GEMMA | QV | {"model": model, "seq_len": seq_len, "recompute": "ffw"}
    plan, hlo = plan_and_hlo(tmp_path, **job)
    assert len(re.findall(r"%splash_mha_fwd\S* = .*tpu_custom_call", hlo)) == 2
    estimate = tpu_tune.plan(**job, compile=False)
    print(estimate)
    assert estimate.step_seconds == pytest.approx(plan.step_seconds, rel=0.2)
    assert estimate.peak_hbm_gib == pytest.approx(plan.peak_hbm_gib, rel=0.2)


@pytest.mark.slow
def test_the_compiler_names_the_size_of_what_does_not_fit():
    plan = tpu_tune.plan(**GEMMA, **QV, seq_len=4096, recompute="projections")
    assert (plan.fits, plan.compiled) == (False, True)
    assert 15.75 < plan.peak_hbm_gib < 20


@pytest.mark.slow
def test_no_device_of_a_pod_holds_the_whole_batch(tmp_path):
    model = models.write_config(tmp_path / "model", SMALL | {"vocab_size": 4096, "intermediate_size": 256})
    fixed = {"seq_len": 128, "batch_size": 512, "microbatch_size": 512, "recompute": "ffw", "method": "full"}
    _, hlo = plan_and_hlo(tmp_path, model=model, tpu="v5e-256", mesh="batch=2,fsdp=32,model=4", **fixed)
    assert "[512,128,256]" not in hlo


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tpu", "mesh", "top_k", "more", "ragged"),
    [
        ("v5e-8", "expert=8", 2, {}, True),
        ("v5e-4", "expert=2,model=2", 8, {"method": "full"}, False),
        ("v3-8", "expert=8", 8, QV, True),
    ],
)
def test_experts_compile_with_megablox(tmp_path, tpu, mesh, top_k, more, ragged):
    config = models.MIXTRAL | {
        "hidden_size": 256,
        "head_dim": 64,
        "intermediate_size": 256,
        "num_local_experts": 16,
        "num_experts_per_tok": top_k,
    }
    fixed = {"seq_len": 128, "batch_size": 8, "microbatch_size": 8, "recompute": "ffw"}
    _, hlo = plan_and_hlo(
        tmp_path, model=models.write_config(tmp_path / "model", config), tpu=tpu, mesh=mesh, **fixed, **more
    )
    assert re.search(r"%gmm.*tpu_custom_call", hlo)
    assert ("ragged-all-to-all" in hlo) == ragged


@pytest.mark.slow
@pytest.mark.parametrize("case", ["70b", "8b", "7b"])
def test_large_models_fit_in_int4(tmp_path, case):
    plan, hlo = plan_and_hlo(tmp_path, **COMPILED[case], seq_len=2048)
    assert " s4[" in hlo
    assert plan.step_seconds < 20


@pytest.mark.slow
@pytest.mark.parametrize(("case", "kind", "gain"), [("v5e-int8", "s8", 1.1), ("v7x-fp8", "f8e4m3fn", 1.3)])
def test_8_bit_operands_travel_and_reach_the_matrix_unit(tmp_path, case, kind, gain):
    plan, hlo = plan_and_hlo(
        tmp_path,
        **COMPILED[case] | GEMMA | {"tpu": COMPILED[case]["tpu"]},
        seq_len=2048,
        recompute="projections",
    )
    assert re.search(rf"= {kind}\[3072,6144\]\S* all-gather", hlo)
    plain, _ = plan_and_hlo(
        tmp_path, **COMPILED[case.partition("-")[0]], seq_len=2048, recompute="projections"
    )
    assert plain.step_seconds > gain * plan.step_seconds


@pytest.mark.slow
def test_a_pipeline_runs_its_ticks_and_every_stage_does_its_part_of_the_head(tmp_path):
    config = SMALL | {"num_hidden_layers": 8, "vocab_size": 32_768, "intermediate_size": 256}
    job = {"model": models.write_config(tmp_path / "model", config), "tpu": "v5e-8", "mtp_weight": 0.3}
    job |= {"seq_len": 1024, "batch_size": 16, "microbatch_size": 16, "recompute": "ffw", "method": "full"}
    _, hlo = plan_and_hlo(tmp_path, **job, mesh="batch=2,stage=4", virtual_stages=2, pipeline_microbatches=8)
    assert pods.pipeline_ticks(hlo) == [8 * 2 + 4 - 1] * 2
    module = parse_module(hlo)
    logits = 0
    for loop in (op for op in module.computations[module.entry].values() if op.opcode == "while"):
        ops = module.computations[loop.callee("body")].values()
        made = [a.shape for op in ops if "th,vh->tv" in op.attributes for a in op.arrays if len(a.shape) == 2]
        logits += module.trips(loop) * max(map(math.prod, made), default=0)
    assert logits == 2 * 16 * 1024 * 32_768 // 8
    assert "conditional(" not in hlo, "some stage may do what others do not"


@pytest.mark.slow
def test_one_row_of_131072_tokens_fits(tmp_path):
    plan_and_hlo(tmp_path, **pods.JOBS["long"], mesh="seq=8", recompute="matmuls")


@pytest.mark.slow
def test_the_network_between_two_slices_is_priced(tmp_path):
    job = {"model": models.write_config(tmp_path / "model", SMALL), "method": "full", "recompute": "ffw"}
    job |= {"seq_len": 128, "batch_size": 8, "microbatch_size": 8, "mesh": "batch=8"}
    joined, hlo = plan_and_hlo(tmp_path, **job, tpu="v5e-4", slices=2)
    assert "megascale" in hlo
    quarter_of_the_gradients = 2 * 3 * 256 * 4096 * 2 / 4  # In bfloat16, from each device of a slice.
    assert joined.step_seconds > quarter_of_the_gradients / 3.125e9
