"""The real TPU compiler, in a process that has no TPU."""

import dataclasses
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies

from tpu_tune.compat import private_apis
from tpu_tune.sharding.hardware import Slice
from tpu_tune.train.step import Job

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class CompileResult:
    """What the compiler reports of a step. One that does not fit has no HLO."""

    peak_bytes: float
    hlo: str = ""
    warning: str | None = None
    """Names the options that it rejected, if any."""


def environment(tpu: Slice) -> dict[str, str]:
    """What libtpu must find when it loads, so that it asks neither a chip nor the cloud's metadata."""
    cloud_name = {"v5e": "v5litepod", "v7x": "tpu7x"}.get(tpu.chip.name, tpu.chip.name)
    return {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": tpu.name.replace(tpu.chip.name, cloud_name),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_LOG_DIR": "disabled",
    }


def absent_devices(tpu: Slice) -> list[jax.Device]:
    """Devices that programs can be compiled for, but not run on. This changes the process for good."""
    os.environ.update(environment(tpu))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    private_apis.assume_installed_libtpu()
    options: dict[str, object] = {}
    if tpu.count > 1:
        options["num_slices"] = tpu.count
    if tpu.devices == 1:
        options["chips_per_host_bounds"] = [1, 1, 1]
    if tpu.chip.cores_in_name == 2:
        options["chip_config_name"] = "megacore"
    name = f"{tpu.chip.name.replace('v7x', 'tpu7x')}:{'x'.join(map(str, tpu.torus))}"
    return topologies.get_topology_desc(name, "tpu", **options).devices


def try_compile(compile_step: Callable[[], jax.stages.Compiled]) -> CompileResult:
    try:
        compiled = compile_step()
    except jax.errors.JaxRuntimeError as error:
        if (needed := needed_bytes(error)) is None:
            raise
        return CompileResult(needed)
    sizes: Any = compiled.memory_analysis()
    return CompileResult(sizes.peak_memory_in_bytes, compiled.as_text() or "")


def try_compile_job(job: Job) -> CompileResult:
    """With the options that `train` would end up with."""
    warnings = []

    def compile_step() -> jax.stages.Compiled:
        step = job.compile()
        warnings.append(step.warning)
        return step.program

    result = try_compile(compile_step)
    return dataclasses.replace(result, warning=warnings[0] if warnings else None)


def needed_bytes(error: Exception) -> float | None:
    """The size that the compiler names when a program does not fit in HBM."""
    match = re.search(r"(?:Used |temporaries \(|Allocation \(size=)([\d.]+)([KMGT]?)", str(error))
    is_hbm = "RESOURCE_EXHAUSTED" in str(error) and "hbm" in str(error)[:400].lower()
    return float(match[1]) * _UNITS[match[2]] if match and is_hbm else None
