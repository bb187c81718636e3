"""Several processes as one job, on `jax.distributed`. With one process, all of this does nothing."""

import contextlib
import itertools
import json
import re
import socket
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from tpu_tune.compat import private_apis
from tpu_tune.config.settings import HostSettings
from tpu_tune.console import display
from tpu_tune.errors import UserError
from tpu_tune.sharding import tpu_host

HEARTBEAT_SECONDS = 30
"""JAX ends every process once one has been silent for this long."""

_GATHER_TIMEOUT_MS = 7 * 24 * 3600 * 1000  # A slow host is waited for. The heartbeat finds a dead one.
_gather_numbers = itertools.count()


def join(settings: HostSettings, on_tpu: bool) -> None:
    """Joins the processes that `settings` name, or else the other hosts of this TPU slice."""
    given = [x is not None for x in (settings.coordinator, settings.num_processes, settings.process_id)]
    if any(given) and not all(given):
        raise UserError("--coordinator, --num-processes and --process-id go together. Give all three.")
    if not jax.distributed.is_initialized():
        if settings.coordinator:
            _initialize(**_coordinator_options(settings))
        elif on_tpu and tpu_host.has_other_hosts():
            _initialize()
    if not is_first():
        display.quiet.set()


def _coordinator_options(s: HostSettings) -> dict[str, Any]:
    address = re.fullmatch(r"(.+):(\d{1,5})", s.coordinator or "")
    if not address or not 0 < int(address[2]) < 2**16:
        raise UserError(f"--coordinator must be HOST:PORT, such as 10.0.0.2:8476, and not {s.coordinator}.")
    if (s.process_id or 0) >= (s.num_processes or 0):
        raise UserError(f"--process-id counts from 0, so it must be below --num-processes {s.num_processes}.")
    is_loopback = address[1] == "localhost" or address[1].startswith("127.")
    if s.process_id == 0:
        try:  # JAX would crash.
            socket.create_server((address[1] if is_loopback else "", int(address[2]))).close()
        except OSError as error:
            raise UserError(
                f"Cannot listen on {s.coordinator}: {error.strerror}. Choose another port."
            ) from None
    return {
        "coordinator_address": s.coordinator,
        "coordinator_bind_address": s.coordinator if is_loopback else None,
        "num_processes": s.num_processes,
        "process_id": s.process_id,
        "cluster_detection_method": "deactivate",
    }


def _initialize(**options: Any) -> None:
    display.say("Waiting for the other hosts, for up to 5 minutes. Each must run this same command.")
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    try:
        jax.distributed.initialize(
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS, shutdown_timeout_seconds=60, **options
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot join the other hosts: {error} In a program, call tpu_tune before anything else uses JAX."
        ) from None


def count() -> int:
    _, processes = private_apis.distributed_process()
    return processes


def is_first() -> bool:
    """The first host writes the logs. On Cloud TPU it is worker 0."""
    index, _ = private_apis.distributed_process()
    return index == 0


def gather(value: Any) -> list[Any]:
    """Each host's `value`, which JSON can hold. All hosts must call this, in the same order."""
    if count() == 1:
        return [value]
    index, _ = private_apis.distributed_process()
    key = f"tpu-tune/{next(_gather_numbers)}"
    private_apis.distributed_set(f"{key}/{index}", json.dumps(value))
    return [
        json.loads(private_apis.distributed_get(f"{key}/{host}", _GATHER_TIMEOUT_MS))
        for host in range(count())
    ]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A barrier at the block's end, where one host's `UserError` is raised on all.

    The block must run no collective.
    """
    try:
        yield
    except UserError as error:
        gather(str(error))
        raise
    for host, problem in enumerate(gather(None)):
        if problem:
            raise UserError(f"On host {host}: {problem}")


def require_same(facts: dict[str, Any]) -> None:
    """Refuses to go on unless all hosts have the same `facts`."""
    first, *others = gather(facts)
    for host, own in enumerate(others, start=1):
        if names := [name for name in first if first[name] != own.get(name)]:
            raise UserError(
                f"Hosts 0 and {host} differ in {', '.join(names)}. Give every host the same command, files "
                "and version of tpu-tune."
            )


@contextlib.contextmanager
def loss_explained() -> Iterator[None]:
    """Turns the errors that follow the death of another host into a `UserError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        is_network_error = re.search("Gloo|UNAVAILABLE|DEADLINE|heartbeat", str(error))
        if count() == 1 or isinstance(error, UserError) or not is_network_error:
            raise
        raise UserError(
            f"Lost another host: {str(error)[:200]}. Run the same command on all hosts again to resume."
        ) from None


def put(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Sends this host's devices their parts of `array`. Its other parts are not read."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def own_rows(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> list[int]:
    """Of a batch of `shape`, whose last axis is the tokens, the rows that this host's devices hold."""
    rows = np.arange(np.prod(shape[:-1])).reshape(shape[:-1])
    indices: Any = sharding.addressable_devices_indices_map(shape).values()
    return sorted({row for index in indices for row in rows[index[:-1]].ravel().tolist()})
