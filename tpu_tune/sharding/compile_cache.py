"""Lets every host of a job reuse its compiled step.

JAX writes its compilation cache only on process 0, so after a restart all hosts would wait while the others
compile. A shared folder does not help where the cache key differs between processes, as it does on CPUs.
`jax_share_binary_between_hosts` passes nothing on when process 0 has a cache hit. So each other host keeps
its own executable, in its own cache folder.

An executable is code. None is ever read from a run's folder, a model's folder or a bucket, nor from a
file that another user could have written.
"""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable

from tpu_tune.console.display import warn
from tpu_tune.sharding import hosts
from tpu_tune.storage.folders import cache_folder, key_of
from tpu_tune.storage.places import Place

_CALLBACK = re.compile(r"custom_call @\w*callback")
_COMPILER_CONFIG = re.compile("optimization|memory_fitting|partitioner")


def compile_or_load(
    lowered: jax.stages.Lowered, mesh: jax.sharding.Mesh, options: Mapping[str, Any] | None
) -> jax.stages.Compiled:
    """As `lowered.compile()`. `options` are the `compiler_options` that it was jitted with."""
    if hosts.is_first() or not jax.config.values["jax_enable_compilation_cache"]:
        return lowered.compile()
    program, devices = lowered.as_text(), list(mesh.devices.flat)
    if _CALLBACK.search(program):  # As in interpreted kernels. It points into this process.
        return lowered.compile()
    file = Place(str(cache_folder("steps") / _key(program, devices, options)))
    try:
        if stored := _read_trusted(Path(file.name)):
            return serialize_executable.deserialize_and_load(
                stored, lowered.in_tree, lowered.out_tree, devices[0].client, devices
            )
    except Exception as error:  # A damaged file can raise anything.
        warn(f"cannot load the compiled step {file} ({type(error).__name__}), so it is compiled again.")
    compiled, is_new = _compile(lowered)
    try:
        if is_new:  # An executable that JAX itself has loaded is serialized without its code on a CPU.
            file.write(serialize_executable.serialize(compiled)[0])
    except (OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
        warn(f"cannot keep the compiled step in {file} ({error}), so the next start compiles it again.")
    return compiled


def _read_trusted(path: Path) -> bytes | None:
    """Refuses a file that others could have written, as on a shared disk."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        about = os.fstat(file.fileno())
        if about.st_uid != os.getuid() or about.st_mode & stat.S_IWOTH:
            raise PermissionError("another user can write it")
        return file.read()


def _compile(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, bool]:
    """Also tells whether the compiler ran, which it does not after a hit in one of JAX's caches."""
    events: list[str] = []

    def listen(event: str, **_: Any) -> None:
        events.append(event.removeprefix("/jax/compilation_cache/"))

    jax.monitoring.register_event_listener(listen)
    try:
        compiled = lowered.compile()
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return compiled, "compile_requests_use_cache" in events and "cache_hits" not in events


def _key(program: str, devices: list[Any], options: Mapping[str, Any] | None) -> str:
    """All that decides the executable. The platform's version names libtpu's build."""
    client = devices[0].client
    config = {name: value for name, value in jax.config.values.items() if _COMPILER_CONFIG.search(name)}
    return key_of(
        {
            "program": program,
            "options": repr(sorted((options or {}).items())),
            "config": repr(sorted(config.items())),
            "flags": [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
            "versions": [jax.__version__, jaxlib.__version__, client.platform_version],
            "devices": [(repr(device), device.device_kind, device.process_index) for device in devices],
            "process": client.process_index(),
        }
    )
