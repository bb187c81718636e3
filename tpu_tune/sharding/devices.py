"""Finds the devices to run on, and sets up the process for them so that users need no flags."""

import importlib.util
import os
import resource
import sys
from collections.abc import Sequence

import jax

from tpu_tune.compat.dependencies import pip_for_tpu
from tpu_tune.config.settings import HostSettings
from tpu_tune.config.values import Simulation
from tpu_tune.console.display import warn
from tpu_tune.errors import UserError
from tpu_tune.sharding import hosts, tpu_host
from tpu_tune.sharding.hardware import Slice, parse_slice
from tpu_tune.sharding.target import Target
from tpu_tune.storage.folders import cache_folder

# XLA ends the process when a CPU collective waits 40 s, which is normal with more devices than cores.
_SIMULATION_FLAGS = {
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": 1800,
    "--xla_cpu_collective_call_terminate_timeout_seconds": 3600,
}
_MOST_SIMULATED_CHIPS = 16


def find_devices(
    device: str = "auto", simulate: Simulation | None = None, others: HostSettings = HostSettings()
) -> list[jax.Device]:
    """The devices of all hosts that the settings ask for, and never a silent fallback to others."""
    _use_compile_cache()
    keep_tensorflow_off_accelerators()
    if simulate and device not in ("auto", "cpu"):
        raise UserError(f"--simulate runs on the CPU, but --device is {device}. Drop one of them.")
    tpu = _simulated_slice(simulate) if isinstance(simulate, str) else None
    platform = (jax.config.values["jax_platforms"] or "").split(",")[0]
    is_tpu_default = platform == "tpu" or (not platform and tpu_host.chips() > 0)
    on_tpu = not simulate and (device == "tpu" or (device == "auto" and is_tpu_default))
    hosts.join(others, on_tpu and tpu_host.chips() > 0)
    if tpu:
        if tpu.devices % hosts.count():
            raise UserError(
                f"{hosts.count()} processes cannot share the {tpu.devices} devices of {tpu.name} evenly. "
                "Change --num-processes or the slice."
            )
        return _simulated(tpu.devices // hosts.count(), tpu.name)
    if simulate:
        return _simulated(int(simulate), simulate)
    if on_tpu:
        return _tpus()
    if device == "cpu" or (not platform and importlib.util.find_spec("jax_plugins") is None):
        # This keeps an installed libtpu from probing for a TPU that is not there.
        jax.config.update("jax_platforms", platform or "cpu")
    try:
        return jax.devices(None if device == "auto" else device)
    except RuntimeError as error:
        raise UserError(
            f"JAX found no {device.replace('auto', platform)} device ({error}). For a GPU, install "
            "jax[cuda13]; to run without one, pass --device cpu."
        ) from None


def find_target(devices: Sequence[jax.Device], simulate: Simulation | None = None) -> Target:
    """What programs for `devices` are built for: themselves, or the slice that they simulate."""
    if isinstance(simulate, str):
        return Target.of_slice(_simulated_slice(simulate), simulated=True)
    return Target.of_devices(devices)


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_memory(devices: Sequence[jax.Device]) -> int:
    """The most bytes that any of these has held so far. CPU devices share the process's memory."""
    stats = list(filter(None, (device.memory_stats() for device in devices)))
    if stats:
        # A TPU counts a program's temporary arrays apart, as reserved.
        return max(s.get("peak_bytes_in_use", 0) + max(0, s.get("peak_bytes_reserved", 0)) for s in stats)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _simulated_slice(name: str) -> Slice:
    tpu = parse_slice(name)
    if tpu.devices > _MOST_SIMULATED_CHIPS:
        raise UserError(
            f"--simulate takes a slice of up to {_MOST_SIMULATED_CHIPS} devices, and {tpu.name} has "
            f"{tpu.devices}. Rehearse on a smaller one, and check this one with plan --tpu {tpu.name}."
        )
    return tpu


def _simulated(count: int, asked: Simulation) -> list[jax.Device]:
    """`count` CPU devices in each process."""
    flags = os.environ.get("XLA_FLAGS", "")
    added = [f"{name}={value}" for name, value in _SIMULATION_FLAGS.items() if name not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()
    # A collective holds one of XLA's threads while it waits, and a device may wait in two at once. With the
    # usual one thread for each device, none is then left for the device that the others wait for.
    threads = int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1)
    os.environ["PJRT_NPROC"] = str(max(threads, 2 * count))
    try:
        jax.config.update("jax_num_cpu_devices", count)
        jax.config.update("jax_platforms", "cpu")
    except RuntimeError:
        pass  # JAX has started. That is fine if it has enough devices, which is checked next.
    devices = jax.devices("cpu")
    if hosts.count() > 1:
        if len(devices) != count * hosts.count():
            raise UserError(
                f"The processes have {len(devices)} devices in all. Give each --simulate {asked}."
            )
        return devices
    if len(devices) < count:
        raise UserError(
            f"Cannot simulate {count} devices: JAX has already started in this process with {len(devices)}. "
            f"Restart Python, and pass simulate={asked!r} to the first call of tpu_tune."
        )
    return devices[:count]


def _tpus() -> list[jax.Device]:
    if not tpu_host.chips():
        raise UserError(
            "A TPU was asked for, but this machine has none. In Colab or Kaggle, choose a TPU runtime. "
            "To try without one, pass --simulate v5e-8."
        )
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(f"This machine has a TPU, but not its library. Run: {pip_for_tpu()}")
    try:
        return jax.devices("tpu")
    except RuntimeError as error:
        if holder := tpu_host.holder():
            raise UserError(
                f"The TPU is held by another process: {holder}. Stop it, or restart its notebook kernel."
            ) from None
        raise UserError(
            f"This machine has a TPU, but JAX could not start it ({error}). Unset JAX_PLATFORMS if it is "
            f"set, upgrade jax and libtpu together with {pip_for_tpu()}, and restart Python."
        ) from None


def _use_compile_cache() -> None:
    """Keeps compiled programs on disk, unless the user has set up JAX's cache already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))


def keep_tensorflow_off_accelerators() -> None:
    """We never import it, but KerasHub does, and its first operation would take a GPU's whole memory."""
    if tensorflow := sys.modules.get("tensorflow"):
        for kind in ("GPU", "TPU"):
            try:
                tensorflow.config.set_visible_devices([], kind)
            except RuntimeError:
                warn(
                    f"TensorFlow has taken the {kind} already. Restart Python, and call tpu_tune before it "
                    "runs."
                )


def is_out_of_memory(error: Exception) -> bool:
    """Of HBM. A kernel that lacks VMEM gives the same status, but no setting of the user's would help."""
    return "RESOURCE_EXHAUSTED" in str(error) and "vmem" not in str(error)[:200].lower()
