import dataclasses

import jax
import pytest

from benchmarks.cases import case
from tests.support import models
from tpu_tune.families import known_config, recognize
from tpu_tune.ops.tuning import compiler_options
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.sharding.target import Target
from tpu_tune.train.compiling import with_accepted_options
from tpu_tune.train.jobs import make_job

FUSION = "xla_tpu_enable_async_collective_fusion"
OPTIONS = {FUSION: "true", f"{FUSION}_fuse_all_gather": "true", "xla_tpu_scoped_vmem_limit_kib": 1}


@pytest.mark.parametrize(("tpu", "is_told"), [("v4-8", True), ("v5p-8", False), ("v6e-8", False)])
def test_only_v4_is_told_to_fuse_gathers_and_the_others_wait_for_them(tpu, is_told):
    options = compiler_options(Target.of_slice(parse_slice(tpu)))
    assert any("gather" in name or "fusion" in name for name in options) == is_told
    settings = case("llama3.1_8b", tpu, 4096, 8, f"fsdp={parse_slice(tpu).devices}")
    price = ranked(settings, known_config(settings.model), parse_slice(tpu))[0].price
    assert (price.waiting < price.traffic) == is_told


def compiler_that_says(message, unless_without):
    def compile_with(options):
        if unless_without in options or unless_without is None:
            raise jax.errors.JaxRuntimeError(message)
        return list(options)

    return compile_with


def test_an_option_that_the_error_names_is_left_out():
    rejected = f"{FUSION}_fuse_all_gather"
    compiler = compiler_that_says(f"INVALID_ARGUMENT: {rejected} is not supported here", rejected)
    used, warning = with_accepted_options(compiler, OPTIONS)
    assert used == [FUSION, "xla_tpu_scoped_vmem_limit_kib"]
    assert f"is not supported here), so it compiled without {rejected}. " in warning


def test_an_error_that_names_none_gives_the_first_option_up_last():
    message = "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem"
    used, _ = with_accepted_options(compiler_that_says(message, "xla_tpu_scoped_vmem_limit_kib"), OPTIONS)
    assert used == [FUSION]
    assert "windowed_einsum" in next(iter(compiler_options(Target.of_slice(parse_slice("v5e-8")))))
    used, warning = with_accepted_options(compiler_that_says(message, FUSION), OPTIONS)
    assert (used, ", ".join(OPTIONS) in warning) == ([], True)
    assert with_accepted_options(list, OPTIONS) == (list(OPTIONS), None)


@pytest.mark.parametrize(
    ("message", "unless_without"), [("RESOURCE_EXHAUSTED: out of HBM", FUSION), ("INTERNAL: a bug", None)]
)
def test_other_errors_are_passed_on(message, unless_without):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        with_accepted_options(compiler_that_says(message, unless_without), OPTIONS)


def test_equal_jobs_are_traced_once_and_other_layouts_are_not_mistaken_for_them(tmp_path):
    model_config, tpu = recognize(models.LLAMA, "llama")[1], parse_slice("v5e-4")
    settings = ranked(case("m", tpu.name, 32, 8, "fsdp=2,model=2", dtype="float32"), model_config, tpu)[
        0
    ].settings

    def lowered(**changes):
        traced = []

        def listen(event, *_, fun_name="", **__):
            traced.extend([event] * (event.endswith("jaxpr_to_mlir_module_duration") and "train" in fun_name))

        jax.monitoring.register_event_duration_secs_listener(listen)
        job = make_job(dataclasses.replace(settings, **changes), model_config, jax.devices()[:4])
        text = job.lower().as_text()
        jax.monitoring.unregister_event_duration_listener(listen)
        return text, bool(traced)

    first, _ = lowered()
    assert lowered(learning_rate=0.5, steps=7) == (first, False)
    (rules := tmp_path / "rules.yaml").write_text("rules:\n  .*/ffw_linear/kernel: [fsdp, model]\n")
    assert lowered(layout=str(rules))[0] != first
