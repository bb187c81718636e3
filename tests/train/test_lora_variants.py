"""The settings of DoRA, rsLoRA and LoRA dropout, and what they add to a step and to its estimate."""

import functools

import pytest

from benchmarks.cases import case
from tests.support import decoding, models
from tests.support.lowered import work_of
from tpu_tune import UserError
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import JobSettings
from tpu_tune.families import known_config, recognize
from tpu_tune.generation.cache import CacheSize, Setup
from tpu_tune.generation.slots import Slots
from tpu_tune.model.tuned_config import tuned_config
from tpu_tune.model.weight_table import trained_paths
from tpu_tune.planning.cost.timing import matmul_seconds
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.train import defaults
from tpu_tune.train.jobs import job_without_devices
from tpu_tune.train.lora_variants import adapter_notes

ATTENTION = ("query", "key", "value", "attention_output")
TPU, GEMMA = parse_slice("v5e-8"), known_config("gemma_7b_en")


def tuned(config, **settings):
    base = recognize(config, "model")[1]
    return tuned_config(base, defaults.with_method(parse(JobSettings, {"model": "m", **settings}), base))


def test_the_scale_of_rslora():
    assert tuned(models.LLAMA, lora_rank=64).lora.scale == 2
    assert tuned(models.LLAMA, lora_rank=64, lora_alpha=4, use_rslora=True).lora.scale == 4 / 8
    assert tuned(models.LLAMA, lora_rank=256, use_rslora=True).lora.scale == 16 / 16


def test_dora_leaves_the_experts_frozen_and_says_so():
    sparse, mixed = tuned(models.MIXTRAL, use_dora=True), tuned(models.QWEN3_MOE, use_dora=True)
    assert sparse.lora.targets == ATTENTION
    assert "decoder_block/ffw_linear/lora_magnitude" in trained_paths(mixed)
    for config in (sparse, mixed):
        assert not [path for path in trained_paths(config) if "experts" in path]
        assert "The experts get no adapters" in adapter_notes(config)[1]
    with pytest.raises(UserError, match="Only this model's experts have ffw_gating_2, and PEFT has no DoRA"):
        tuned(models.MIXTRAL, use_dora=True, lora_targets="q_proj,up_proj")


def test_the_same_targets_resume_a_dora_run_with_experts():
    given = parse(JobSettings, {"model": "m", "lora_targets": "all", "lora_dropout": 0, "use_rslora": True})
    left = defaults.without_held(given, tuned(models.MIXTRAL, use_dora=True))
    assert (left.lora_targets, left.lora_dropout, left.use_rslora) == (None, None, True)


def test_the_experts_train_without_dropout_and_that_is_said():
    assert (
        "experts' adapters train without dropout" in adapter_notes(tuned(models.MIXTRAL, lora_dropout=0.1))[1]
    )
    assert len(adapter_notes(tuned(models.MIXTRAL, lora_dropout=0.1, lora_targets="query"))) == 1
    assert not adapter_notes(tuned(models.MIXTRAL))
    with pytest.raises(UserError, match="--lora-dropout would have no effect"):
        tuned(models.MIXTRAL, lora_dropout=0.1, lora_targets="gate_up_proj")


@functools.cache
def candidate(**settings):
    fixed = {"mesh": "fsdp=8", "recompute": "projections", "microbatch_size": 8, "lora_rank": 16}
    return ranked(case("gemma_7b_en", "v5e-8", 1024, 16, **fixed, **settings), GEMMA, TPU)[0]


def test_the_estimate_counts_what_they_add():
    plain, dora = candidate(), candidate(use_dora=True)
    dropout, both = candidate(lora_dropout=0.1), candidate(use_dora=True, lora_dropout=0.1)
    assert candidate(use_rslora=True).price == plain.price
    assert plain.price.compute < min(dora.price.compute, dropout.price.compute)
    assert matmul_seconds(dora.workload) == matmul_seconds(plain.workload)
    layers, head = 28 * 3072 * (4 * 4096 + 3 * 24_576), 3072 * 256_000
    assert matmul_seconds(both.workload) / matmul_seconds(plain.workload) == pytest.approx(
        (2 * layers + head) / (layers + head)
    )
    # In each of 28 layers, 1024 tokens of bfloat16: the result of attention and of the MLP's four pieces.
    assert dora.memory.activations - plain.memory.activations == pytest.approx(
        28 * 1024 * 2 * 5 * 3072, rel=0.01
    )
    assert both.memory.activations > dora.memory.activations


@pytest.mark.slow
def test_a_tpus_step_finds_the_norms_once_and_repeats_no_matmul():
    def flops(**settings):
        job = job_without_devices(candidate(**settings).settings, GEMMA, TPU)
        return work_of(job.lower(), job.execution.mesh.shape).flops

    kernels = 28 * 3072 * (4 * 4096 + 3 * 24_576)
    plain, one_pass = flops(), 2 * 16 * 1024 * kernels
    rotations = 2 * 16 * 1024 * 28 * (4096 + 4096) * 256  # Queries and keys are saved before they are turned.
    # AᵀW at rank 16, once for both microbatches. AᵀA and its product with B are the rest.
    assert flops(use_dora=True) - plain - rotations == pytest.approx(2 * 16 * kernels, rel=0.02)
    assert flops(use_dora=True, lora_dropout=0.1) - plain == pytest.approx(2 * one_pass, rel=0.01)


def test_decoding_finds_the_norms_before_its_loop():
    config, execution, params = decoding.random_model(models.LLAMA, use_dora=True)
    setup = Setup(config, execution, CacheSize(1, 64))
    assert "= sqrt " in str(decoding.traced_decoding(setup, params).jaxpr)
    assert "= sqrt " not in str(decoding.traced_decoding(setup, Slots(setup, params, []).params).jaxpr)
