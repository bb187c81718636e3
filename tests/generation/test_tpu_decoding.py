"""Generation as a TPU would run it: with its kernels interpreted, lowered at full size, and on a mesh."""

import re

import numpy as np
import pytest

from tests.support import decoding, models, newer
from tests.support.cases import long, slow
from tests.support.decoding import branching_prompts, generate, largest_error, random_model
from tpu_tune.families import known_config
from tpu_tune.generation import programs, sizing
from tpu_tune.generation.cache import CacheSize, Setup, cache_shapes
from tpu_tune.generation.prefill_rows import packed
from tpu_tune.generation.prefix_tree import Request, Span
from tpu_tune.model.execution import Execution
from tpu_tune.model.variables import lay_out
from tpu_tune.ops import paged_attention
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.sharding.mesh import absent_mesh
from tpu_tune.sharding.rules import read_rules
from tpu_tune.sharding.target import Target

WIDE_HEADS = {"head_dim": 128, "num_attention_heads": 4, "max_position_embeddings": 128}
COLLECTIVE = re.compile(r"= (\(.*?\)|\S+) (all-gather|all-to-all|collective-permute|all-reduce)(?:-start)?\(")


@pytest.mark.parametrize(
    ("config", "mesh", "is_paged"),
    [
        slow(models.LLAMA | WIDE_HEADS, {"fsdp": 4, "model": 2}, True),
        long(models.MIXTRAL | WIDE_HEADS | {"sliding_window": 70}, {"expert": 2, "fsdp": 4}, True),
        long(newer.CONFIGS["gpt-oss-moe"], {"expert": 4, "model": 2}, False),
        long(newer.CONFIGS["deepseek-moe"], {"expert": 8}, False),
        long(newer.CONFIGS["gemma4"], {"fsdp": 8}, False),
    ],
    ids=["dense", "experts and a window", "sinks", "latents", "shared keys"],
)
def test_the_simulated_tpu_matches_the_plain_path(monkeypatch, config, mesh, is_paged):
    calls, kernel = [], paged_attention.ragged_paged_attention
    monkeypatch.setattr(
        paged_attention, "ragged_paged_attention", lambda *a, **k: calls.append(1) or kernel(*a, **k)
    )
    plain, settings = random_model(config), {"temperature": 1.0, "max_new_tokens": 6, "n": 2, "batch_size": 8}
    simulated = decoding.on_mesh(plain, mesh, Target.of_slice(parse_slice("v5e-8"), simulated=True))
    samples = generate(simulated, branching_prompts(), **settings)
    assert bool(calls) == is_paged
    assert largest_error(plain, samples, 128) < 5e-5
    assert [sample.token_ids for sample in samples] == decoding.answers(
        plain, branching_prompts(), **settings
    )


@pytest.mark.parametrize(
    ("name", "mesh", "kernels"),
    [
        ("meta-llama/Llama-3.1-8B", {"fsdp": 8}, ["ragged_paged_attention"]),
        long("meta-llama/Llama-3.1-8B", {"model": 8}, ["ragged_paged_attention"]),
        long("openai/gpt-oss-20b", {"expert": 8}, ["gmm"]),
        long("google/gemma-4-31B", {"fsdp": 8}, []),
        long("Qwen/Qwen3.5-9B", {"fsdp": 8}, []),
    ],
)
def test_both_programs_lower_for_a_tpu_at_full_size(name, mesh, kernels):
    config, tpu = known_config(name), parse_slice("v5e-8")
    target = Target.of_slice(tpu)
    devices = absent_mesh(mesh, target)
    params = lay_out(config, read_rules("default"), devices, "bfloat16", training=False).arrays
    execution = Execution(devices.backend_mesh, target, "bfloat16")
    free = tpu.hbm_bytes - sizing._bytes_on_each_device(params.values())
    setup = Setup(config, execution, sizing.choose_size(config, execution, free, 2000, 10_000, None))
    if "Llama" in name:  # A token takes 128 KiB, so these take 8 GiB of each device's 16.
        assert setup.size == (256, 2048)

    decoding_text = decoding.traced_decoding(setup, params).lower(lowering_platforms=("tpu",)).as_text()
    assert all(kernel in decoding_text for kernel in kernels)
    span = Span(Request(np.zeros(1000, np.int32), 0, 0, None), 0, 1000, None, False, slot=0)
    batch, _ = next(packed(setup, [span]))
    prefill = programs.prefill.trace(setup.beside(params), params, cache_shapes(setup), batch)
    assert "splash" in prefill.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("config", "mesh"),
    [
        (models.MIXTRAL, {"fsdp": 8}),
        slow(models.LLAMA | {"tie_word_embeddings": True}, {"fsdp": 8}),
        long(models.LLAMA, {"fsdp": 4, "model": 2}),
        long(models.GEMMA, {"fsdp": 4, "model": 2}),
        long(models.MIXTRAL, {"expert": 2, "fsdp": 4}),
        *(long(newer.CONFIGS[name], {"fsdp": 8}) for name in ("deepseek-moe", "gemma4", "qwen3.5")),
    ],
)
def test_the_compiled_decoding_loop_moves_no_weights(config, mesh):
    """Nothing that travels is larger than a hidden state for each row and each of up to three experts."""
    wide = {"hidden_size": 384} | ({"intermediate_size": 320} if "intermediate_size" in config else {})
    config, execution, params = decoding.on_mesh(random_model(config | wide), mesh)
    setup = Setup(config, execution, CacheSize(8, 64))
    text = decoding.traced_decoding(setup, params).lower().compile().as_text()
    shapes = [
        [int(size) for size in shape.split(",")]
        for result, _ in COLLECTIVE.findall(text)
        for shape in re.findall(r"\[([\d,]+)\]", result)
    ]
    assert 0 < max(map(np.prod, shapes)) <= 8 * 3 * 384
