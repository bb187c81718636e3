import re

import jax
import pytest
import yaml

from tests.support import models, runs
from tpu_tune import UserError
from tpu_tune.api import auto_config
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.train import loop, step
from tpu_tune.train.step import Job

# As libtpu words it.
TOO_LARGE = (
    "RESOURCE_EXHAUSTED: Ran out of memory on HBM, the total memory required for HLO temporaries (16.50G) "
    "exceeds available HBM (15.75G)."
)


@pytest.fixture
def compile_fails(monkeypatch):
    """Takes the one simulated device for a v5e, on which the first compiles run out of memory."""

    def fails(times):
        compile_step, tried = Job.compile, []

        def failing(job):
            tried.append(job)
            if len(tried) <= times:
                raise jax.errors.JaxRuntimeError(TOO_LARGE)
            return compile_step(job)

        monkeypatch.setattr(auto_config, "slice_of", lambda *_: parse_slice("v5e-1"))
        monkeypatch.setattr(Job, "compile", failing)
        return tried

    return fails


def test_a_choice_that_does_not_compile_gives_way_to_a_smaller(
    compile_fails, llama, id_rows, tmp_path, capsys
):
    tried = compile_fails(1)
    run = runs.train(llama, id_rows, tmp_path, steps=2, recompute="ffw")
    assert tried[1].microbatch_size < tried[0].microbatch_size
    assert (
        yaml.safe_load((run.path / "config.yaml").read_text())["microbatch_size"] == tried[1].microbatch_size
    )
    assert "needs 16.50 GiB on each device, which is too much. Trying" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_goes_on_without_the_options_that_the_compiler_rejects(
    llama, id_rows, tmp_path, monkeypatch, capsys
):
    """The CPU's compiler really does reject a TPU's."""
    monkeypatch.setattr(step, "compiler_options", lambda *_: {"xla_tpu_scoped_vmem_limit_kib": 12288})
    assert runs.train(llama, id_rows, tmp_path, steps=1).finished
    assert "compiled without xla_tpu_scoped_vmem_limit_kib" in capsys.readouterr().err


def test_running_out_of_memory_becomes_advice(compile_fails, id_rows, tmp_path):
    compile_fails(1)
    model = models.write_config(
        tmp_path / "model",
        models.LLAMA | {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 16},
    )
    with pytest.raises(
        UserError, match=r"needs 16.50 GiB .* smallest change that fits: --.* slice that fits: v5e-4"
    ):
        runs.train(model, id_rows, tmp_path / "run", microbatch_size=8, recompute="projections", seq_len=512)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "raised"),
    [("RESOURCE_EXHAUSTED: Out of memory", UserError), ("INTERNAL", jax.errors.JaxRuntimeError)],
)
def test_only_a_lack_of_memory_is_explained_while_running(
    monkeypatch, llama, id_rows, tmp_path, text, raised
):
    def fail(*_):
        raise jax.errors.JaxRuntimeError(text)

    monkeypatch.setattr(loop.Loop, "run", fail)
    with pytest.raises(raised):
        runs.train(llama, id_rows, tmp_path, steps=2)


@pytest.mark.slow
def test_simulated_devices_split_the_weights_and_the_rows(llama, id_rows, tmp_path):
    run = runs.train(llama, id_rows, tmp_path, steps=1, simulate=8, batch_size=4)
    assert yaml.safe_load((run.path / "config.yaml").read_text())["mesh"] == {
        "batch": 1,
        "expert": 1,
        "fsdp": 4,
        "model": 2,
    }


def test_a_profile_and_the_step_time(llama, id_rows, tmp_path, capsys):
    run = runs.train(llama, id_rows, tmp_path, steps=6, profile=True)
    (trace,) = (run.path / "profile").glob("plugins/profile/*/*.xplane.pb")
    assert b"train_step" in trace.read_bytes()
    assert re.search(r"Step time: [\d.e-]+ s measured, [\d.e-]+ s predicted", capsys.readouterr().err)
