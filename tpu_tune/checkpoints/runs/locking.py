"""Gives a run's folder to one run at a time, and makes sure that all of its hosts see that folder."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock

from tpu_tune.console.display import say
from tpu_tune.errors import UserError
from tpu_tune.sharding import hosts
from tpu_tune.storage import buckets
from tpu_tune.storage.places import Place

_LOCK = ".lock"
_HEARTBEAT_SECONDS = 5.0
_HEARTBEATS_MISSED = 4
_SHARED_DISK_DELAY_SECONDS = 10


@contextlib.contextmanager
def owning(run: Place) -> Iterator[Callable[[], None]]:
    """Holds the folder's lock, and yields a function that raises if another run has taken it over."""
    with contextlib.ExitStack() as stack:
        check: Callable[[], None] = lambda: None  # noqa: E731
        with hosts.together():
            if hosts.is_first() and run.path:
                stack.enter_context(_file_lock(run))
            elif hosts.is_first():
                check = stack.enter_context(_BucketLease(run)).check
        if hosts.count() > 1:
            _require_shared(run)
        yield check


def _in_use(run: Place) -> UserError:
    return UserError(f"Another run is training in {run}. Wait for it, stop it, or choose another --output.")


@contextlib.contextmanager
def _file_lock(run: Place) -> Iterator[None]:
    """The system drops this lock when its process ends, however it ends."""
    assert run.path
    is_new = not run.path.exists()
    lock = filelock.FileLock(run.path / _LOCK)
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise _in_use(run) from None
    except OSError as error:
        raise UserError(
            f"Cannot write to {run}: {error.strerror}. Choose another --output. To go on from a read-only "
            "run, name it in --resume-from."
        ) from None
    try:
        yield
    finally:
        lock.release()
        if is_new and run.children() in ([], [_LOCK]):  # A command that was refused leaves nothing.
            run.remove()


class _BucketLease:
    """A lock in a bucket, where filelock does not work.

    The owner keeps rewriting a file as a heartbeat. A file that stops changing belongs to a dead run.
    """

    def __init__(self, run: Place) -> None:
        self._run, self._file, self._token = run, run / _LOCK, uuid.uuid4().hex.encode()
        self._ended, self._lost = threading.Event(), threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_alive, daemon=True)

    def __enter__(self) -> "_BucketLease":
        if seen := self._file.read():
            seconds = _HEARTBEATS_MISSED * _HEARTBEAT_SECONDS
            say(f"{self._run} has a lock. Watching for {seconds:.0f} s whether its run is alive.")
            for _ in range(_HEARTBEATS_MISSED):
                time.sleep(_HEARTBEAT_SECONDS)
                if self._file.read() not in (seen, None):
                    raise _in_use(self._run)
            self._file.remove()
        with buckets.explained(self._run):
            try:
                buckets.filesystem().pipe_file(self._file.name, self._token, mode="create")
            except FileExistsError:
                raise _in_use(self._run) from None
        self._heartbeat.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._heartbeat.join()
        if not self._lost.is_set():
            with contextlib.suppress(UserError):
                self._file.remove()

    def check(self) -> None:
        if self._lost.is_set():
            raise UserError(
                f"Another run took over {self._run} while this one could not reach it. Let that one go on."
            )

    def _keep_alive(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(UserError):  # The next heartbeat may get through.
                content = self._file.read()
                if content and not content.startswith(self._token):
                    self._lost.set()
                    return
                self._file.write(self._token + f" {time.time()}".encode())


def _require_shared(run: Place) -> None:
    """Each host writes a file, and must see everyone's."""
    own = f".host-{uuid.uuid4().hex}"
    names = hosts.gather(own)
    is_new = run.path is not None and not run.path.exists()
    try:
        with hosts.together():
            try:
                (run / own).write(b"")
            except OSError as error:
                raise UserError(
                    f"Cannot write to {run}: {error.strerror}. Choose another --output."
                ) from None
        deadline = time.monotonic() + _SHARED_DISK_DELAY_SECONDS  # A network disk may show new files late.
        with hosts.together():
            while not set(names) <= set(run.children()):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"The hosts do not share {run}, so each would hold only a part of every checkpoint. "
                        "Give an --output in gs://, or on a disk that all of them mount."
                    )
                time.sleep(0.5)
    finally:
        with contextlib.suppress(OSError):
            (run / own).remove()
            if is_new and run.path:
                run.path.rmdir()
