import re

import pytest
from jax.experimental import topologies

from tpu_tune.api.jobs import make_job
from tpu_tune.families import recognize
from tpu_tune.parsing import parse
from tpu_tune.settings import JobSettings

GEMMA_7B = {
    "model_type": "gemma",
    "vocab_size": 256_000,
    "hidden_size": 3072,
    "intermediate_size": 24_576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
}


@pytest.mark.slow
def test_gemma_7b_at_4096_compiles_for_v5e_8_with_splash_and_fits(monkeypatch):
    pytest.importorskip("libtpu")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    monkeypatch.setenv("TPU_WORKER_ID", "0")
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    monkeypatch.setenv("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    settings = parse(JobSettings, {"model": "gemma", "batch_size": 8, "seq_len": 4096})
    devices = topologies.get_topology_desc("v5e:2x4", "tpu").devices
    compiled = make_job(settings, recognize(GEMMA_7B, "gemma")[1], devices)[1].lower().compile()
    peak = compiled.memory_analysis().peak_memory_in_bytes / 2**30
    print(f"compiled for v5e-8: {peak:.2f} GiB a device")
    assert peak < 15.75
    assert re.search(r"%splash_mha_fwd.*tpu_custom_call", compiled.as_text())
