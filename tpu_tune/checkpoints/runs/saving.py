"""Writes checkpoints in the background, and keeps the last few and the best."""

import contextlib
import math
import re
import shutil
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax

from tpu_tune.checkpoints.runs.checkpoints import Checkpoint, saved_steps
from tpu_tune.checkpoints.runs.state import TrainState, by_name, device_checksums, host_checksums
from tpu_tune.compat import private_apis
from tpu_tune.console.display import byte_size, duration, warn
from tpu_tune.errors import UserError
from tpu_tune.model.weight import Params
from tpu_tune.sharding import hosts
from tpu_tune.storage import buckets
from tpu_tune.storage.places import Place

KEPT_STEPS = "kept_steps"
"""In a checkpoint's facts: the earlier checkpoints that a run needs if it resumes from this one."""

_CHUNK_BYTES = 2**26
"""Stacked weights are chunked between layers, so that an export reads a few at a time."""
_SHARED_WRITE_BYTES = 2**23
"""Replicas each write a part of an array only if they get this much. Each part costs Orbax a compile."""
_USUAL_BYTES_PER_SECOND = 1e8
_SLOWEST_BYTES_PER_SECOND = 1e6
_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600
_writes: weakref.WeakSet[Future[None]] = weakref.WeakSet()


def size_of(tree: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(tree))


def _timeout_seconds(size: int) -> int:
    """Long enough that only a write that hangs fails, even where all hosts write to one disk.

    It takes the place of Orbax's 20 minutes for the write, the commit and the barriers after them. Orbax's
    other limits are on the making of folders, which takes no longer for a large checkpoint.
    """
    return min(3600 + int(size / _SLOWEST_BYTES_PER_SECOND), _MAX_TIMEOUT_SECONDS)


def _writer(timeout: int) -> Any:
    import orbax.checkpoint as ocp  # Slow, and only training needs it.

    arrays = ocp.type_handlers.ArrayHandler(
        min_slice_bytes_for_replica_parallel=_SHARED_WRITE_BYTES,
        array_metadata_store=private_apis.orbax_array_metadata_store(),
    )
    state = ocp.PyTreeCheckpointHandler(
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    )
    parts = ocp.handlers.create_default_handler_registry(state=state, facts=ocp.JsonCheckpointHandler())
    return ocp.AsyncCheckpointer(
        ocp.CompositeCheckpointHandler(handler_registry=parts),
        async_options=ocp.AsyncOptions(timeout_secs=timeout),
    )


def best_of(steps: Sequence[int], ranks: Mapping[int, float]) -> int | None:
    return min((step for step in steps if step in ranks), key=ranks.__getitem__, default=None)


def worth_keeping(
    steps: Sequence[int], ranks: Mapping[int, float], keep: int, needed: Sequence[int] = ()
) -> list[int]:
    """The last `keep` of `steps`, the best, and those that are `needed`."""
    kept = {*steps[-keep:], best_of(steps, ranks), *needed}
    return [step for step in steps if step in kept]


def remove_unfinished(run: Place) -> None:
    """Removes what an interrupted write, copy or removal of a checkpoint has left."""
    whole = set(map(str, saved_steps(run)))
    for name in (run / "checkpoints").children():
        if name not in whole and re.fullmatch(r"\d+|.*(orbax-checkpoint-tmp.*|\.removing|\.partial)", name):
            (run / "checkpoints" / name).remove()


def wait_for_abandoned_writes() -> None:
    """A second interrupt in a notebook leaves a checkpoint being written, which the next run must see."""
    for write in list(_writes):
        with contextlib.suppress(UserError):
            write.result()


def require_space(
    run: Place, size: int, planned: int, most: int, export_size: int, is_replaced: bool = False
) -> None:
    """Checks the disk for `planned` further checkpoints of `size` bytes, of which at most `most` are kept.

    `is_replaced` says that the checkpoints in `run` will be removed first.
    """
    if not run.path:
        return
    free = shutil.disk_usage(run.path).free
    unfilled = most - len(saved_steps(run))
    if is_replaced:
        old = run / "checkpoints"
        free, unfilled = free + sum((old / name).size() for name in old.files()), most
    sure = max(1, min(unfilled, planned)) * size
    possible = max(1, unfilled) * size  # Stops and --checkpoint-minutes add checkpoints.
    fix = "Free some space, lower --keep-checkpoints, or choose another --output."
    if sure > free:
        raise UserError(
            f"The checkpoints need {byte_size(sure)}, and {run} has {byte_size(free)} free. {fix}"
        )
    if possible > free:
        warn(
            f"if this run is stopped or takes long, its checkpoints need {byte_size(possible)} of the "
            f"{byte_size(free)} free. {fix}"
        )
    elif sure + export_size > free:
        warn(
            f"a merged export takes {byte_size(export_size)}, and this disk will have "
            f"{byte_size(free - sure)} left. Export to another disk, from another machine, or as peft."
        )


class Saver:
    """Saves through Orbax, one checkpoint at a time. Leaving the context waits for the last write.

    `ranks` are the steps' held-out scores, with the lowest best, which the caller keeps up to date.
    """

    def __init__(self, run: Place, keep: int, ranks: Mapping[int, float], like: TrainState) -> None:
        buckets.choose_clients()
        self._run, self._keep, self._ranks = run, keep, ranks
        self._timeout = _timeout_seconds(size_of(like))
        self._writer = _writer(self._timeout)
        self._finisher = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self.seconds = 1 + size_of(like) / hosts.count() / _USUAL_BYTES_PER_SECOND
        """How long the last checkpoint took, or a guess."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        if kind is None:
            self.wait()
        elif hosts.count() == 1:  # Another host may be gone, and would be waited for.
            with contextlib.suppress(UserError):
                self.wait()

    def save(self, step: int, state: TrainState, average: Params, facts: dict[str, Any]) -> None:
        """Returns once `state` is off the devices."""
        import orbax.checkpoint as ocp

        self.wait()
        started = time.monotonic()
        tree = {name: part for name, part in state._asdict().items() if jax.tree.leaves(part)}
        if average:
            tree["ema"] = average
        sums = device_checksums(by_name(state)) | {
            f"ema.{path}": n for path, n in host_checksums(average).items()
        }
        chunks = jax.tree.map(
            lambda a: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,)[: a.ndim]), tree
        )
        parts = ocp.args.Composite(
            state=ocp.args.PyTreeSave(tree, save_args=chunks),
            facts=ocp.args.JsonSave(facts | {"checksums": sums}),
        )
        with self._explained(step):
            self._writer.save(Checkpoint(self._run, step).folder.name, args=parts)
        self._pending = self._finisher.submit(self._finish, step, started, facts.get(KEPT_STEPS, ()))
        _writes.add(self._pending)

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _finish(self, step: int, started: float, needed: Sequence[int]) -> None:
        with self._explained(step):
            self._writer.wait_until_finished()
            if hosts.is_first():
                self._remove_old(needed)
        self.seconds = time.monotonic() - started

    def _remove_old(self, needed: Sequence[int]) -> None:
        # Orbax's CheckpointManager deletes in place, so a kill would leave half a checkpoint under its step.
        steps = saved_steps(self._run)
        for old in set(steps) - set(worth_keeping(steps, self._ranks, self._keep, needed)):
            Checkpoint(self._run, old).remove()

    @contextlib.contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except (UserError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax wraps what it meets in bare Exceptions.
            causes = [error, error.__cause__, error.__context__]
            is_full = any(re.search("No space left|ENOSPC|[Qq]uota exceeded", str(cause)) for cause in causes)
            with contextlib.suppress(OSError, UserError):
                if hosts.is_first():
                    remove_unfinished(self._run)
            last = max(saved_steps(self._run), default=0)
            reason = str(error)[:300]
            if is_full:
                reason = "the disk is full"
            elif isinstance(error, TimeoutError):
                reason = f"the write timed out, with a limit of {duration(self._timeout)} ({reason})"
            raise UserError(
                f"Could not save step {step} in {self._run}: {reason}. "
                f"Free some space or restore the access, and the same command goes on after step {last}."
            ) from None
