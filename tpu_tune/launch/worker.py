"""What `launch` does on a worker: `python -m tpu_tune.launch.worker ACTION FOLDER`.

FOLDER holds `lock`, which is taken while a run lasts, and `job/` with the run's config, files and log.
"""

import codecs
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import filelock

from tpu_tune.console.display import printable
from tpu_tune.errors import UserError
from tpu_tune.storage.files import read_json, user_path
from tpu_tune.storage.places import Place

CONFIG, ABOUT, CREDENTIALS = "config.yaml", "about.json", "credentials.json"
BUSY = "A run is going on here. Wait for it, or end it with launch --stop."
_STOP_SECONDS = 600


def cache_variables(folder: Path) -> dict[str, str]:
    """The variables that put downloads, tokens and compiled programs in `folder`."""
    from huggingface_hub import constants

    return {
        "XDG_CACHE_HOME": str(folder),
        "HF_HOME": str(folder / "huggingface"),
        "HF_HUB_CACHE": str(folder / "huggingface/hub"),
        "HF_TOKEN_PATH": constants.HF_TOKEN_PATH,  # A login on this machine would move with HF_HOME.
        "KAGGLEHUB_CACHE": str(folder / "kagglehub"),
        "TFDS_DATA_DIR": os.environ.get("TFDS_DATA_DIR") or str(folder / "tensorflow_datasets"),
    }


class Worker:
    def __init__(self, folder: Path) -> None:
        self.folder, self.job = folder.resolve(), folder.resolve() / "job"
        self._lock = filelock.FileLock(self.folder / "lock")

    @property
    def is_running(self) -> bool:
        try:
            self._lock.acquire(timeout=0.2)  # Another caller of this may hold it for a moment.
        except filelock.Timeout:
            return True
        self._lock.release()
        return False

    @property
    def exit_code(self) -> int | None:
        return int((self.job / "exit").read_text()) if (self.job / "exit").is_file() else None

    def check_writable(self) -> None:
        """Tries the cache folder, and writes a file to the output for all workers to look for."""
        self._cache_variables()
        output, prefix = self._output()
        try:
            (output / f"{prefix}{uuid.uuid4().hex}").write(b"")
        except OSError as error:
            raise UserError(
                f"This worker cannot write {output}: {error.strerror}. Choose another output."
            ) from None

    def check_shared(self, workers: str) -> None:
        """Refuses an output in which the files that all workers have written are not visible."""
        output, prefix = self._output()
        seen = sum(name.startswith(prefix) for name in output.children())
        if seen < int(workers):
            raise UserError(
                f"This worker sees the files of {seen} of {workers} workers in {output}. Give an output in "
                "gs://, or on a disk that all of them mount."
            )

    def start(self) -> None:
        """Returns once the run has a process that outlives this one."""
        if self.is_running:
            raise UserError(BUSY)
        credentials = {}
        if (file := self.job / CREDENTIALS).is_file():
            credentials = json.loads(file.read_text())
            file.unlink()
        environment = os.environ | self._cache_variables() | credentials
        output, prefix = self._output()
        for name in (name for name in output.children() if name.startswith(prefix)):
            (output / name).remove()
        with (self.job / "log").open("wb") as log:
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "tpu_tune.launch.worker", "supervise", self.folder],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        while not (self.job / "pid").is_file():
            if supervisor.poll() is not None:
                raise UserError(f"The run did not start: {self._last_line()}")
            time.sleep(0.05)

    def supervise(self) -> None:
        """Holds the lock while `train` runs, passes SIGTERM on to it, and records its exit code."""
        with self._lock.acquire(timeout=5):
            command = [sys.executable, "-P", "-m", "tpu_tune.cli.main", "train", str(self.job / CONFIG)]
            with subprocess.Popen(command, cwd=read_json(self.job / ABOUT).get("cwd") or self.job) as run:
                signal.signal(signal.SIGTERM, lambda *_: run.terminate())
                Place(str(self.job / "pid")).write(str(os.getpid()).encode())
            code = run.returncode
            Place(str(self.job / "exit")).write(str(code if code >= 0 else 128 - code).encode())

    def state(self) -> str:
        if not (self.job / "pid").is_file():
            return "nothing was started"
        if self.is_running:
            return f"running. {self._last_line()}"
        meanings = {0: "ended", 143: "stopped", None: "cut off, as by a restart"}
        meaning = meanings.get(self.exit_code, f"failed with code {self.exit_code}")
        return f"{meaning}. {self._last_line()}"

    def status(self) -> None:
        print(f"{socket.gethostname()}: {self.state()}")

    def logs(self) -> None:
        """Prints the log, and follows it until the run ends."""
        if not (self.job / "log").is_file():
            raise UserError("Nothing was started here, so there is no log.")
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with (self.job / "log").open("rb") as log:
            is_running = True
            while is_running:
                is_running = self.is_running  # It waits a moment while the run goes on.
                print(printable(decoder.decode(log.read())), end="", flush=True)

    def ask_to_stop(self) -> None:
        if self.is_running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int((self.job / "pid").read_text()), signal.SIGTERM)

    def wait(self) -> None:
        try:
            self._lock.acquire(timeout=_STOP_SECONDS)
        except filelock.Timeout:
            raise UserError("The run is still saving, or it hangs. See launch --logs.") from None
        self._lock.release()

    def stop(self) -> None:
        self.ask_to_stop()
        self.wait()
        self.status()

    def _cache_variables(self) -> dict[str, str]:
        """Makes the job's cache folder, if it names one. A relative one starts at the home folder."""
        if not (name := read_json(self.job / ABOUT).get("cache_dir")):
            return {}
        folder = Path.home() / user_path(name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(
                f"This worker cannot write the cache {folder}: {error.strerror}. Mount its disk for writing "
                "on every worker, or choose another --cache-dir."
            ) from None
        return cache_variables(folder)

    def _output(self) -> tuple[Place, str]:
        """The run's output, and the prefix of the files that this launch's workers write to test it."""
        about = read_json(self.job / ABOUT)
        return Place.of(about["output"]), f".host-{about['launch']}-"

    def _last_line(self) -> str:
        with (self.job / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
            return printable(log.read().decode(errors="replace").strip().rpartition("\n")[2])


def main(action: str, folder: str, *arguments: str) -> int:
    try:
        getattr(Worker(Path(folder)), action)(*arguments)
    except UserError as error:
        print(printable(f"{socket.gethostname()}: {error}"), file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
