"""Launches processes on this machine, in place of a TPU's workers."""

import dataclasses
import shlex
import shutil
import socket
from pathlib import Path

from tpu_tune.config.commands import LaunchSettings
from tpu_tune.config.parsing import as_flags
from tpu_tune.config.settings import TrainSettings
from tpu_tune.console.display import printable, say
from tpu_tune.data.sources.source import require_data
from tpu_tune.errors import UserError
from tpu_tune.launch import bundle
from tpu_tune.launch.worker import BUSY, Worker, cache_variables
from tpu_tune.storage.files import user_path
from tpu_tune.storage.folders import cache_folder, key_of
from tpu_tune.storage.places import Place


class LocalLauncher:
    """A launch is identified by its `output`."""

    def __init__(self, settings: LaunchSettings, output: str) -> None:
        self._settings, self._output = settings, Place.of(output).name
        self._folder = cache_folder("launches") / key_of(self._output)
        self._workers = [Worker(self._folder / str(number)) for number in range(settings.local or 1)]

    def launch(self, settings: TrainSettings) -> None:
        require_data([*settings.data, *(settings.eval_data or ())])
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        shared = dataclasses.replace(
            settings, output=self._output, coordinator=address, num_processes=len(self._workers)
        )
        per_process = [dataclasses.replace(shared, process_id=number) for number in range(len(self._workers))]
        cache = user_path(self._settings.cache_dir).resolve() if self._settings.cache_dir else None
        if self._settings.dry_run:
            for own in per_process:
                print(printable(_train_command(own, cache)), "&")
            return
        if self._workers[0].is_running:
            raise UserError(BUSY)
        for worker, own in zip(self._workers, per_process, strict=True):
            shutil.rmtree(worker.job, ignore_errors=True)
            worker.job.mkdir(parents=True)
            bundle.write_job(worker.job, own, str(cache) if cache else None, Path.cwd())
        for worker in self._workers:
            worker.start()
        say(f"The run has started, with its logs in {self._folder}. The same command with --stop ends it.")
        if not self._settings.detach:
            self.logs()

    def status(self) -> None:
        for number, worker in enumerate(self._workers):
            print(f"process {number}: {worker.state()}")

    def logs(self) -> None:
        self._workers[0].logs()
        for number, worker in enumerate(self._workers):
            worker.wait()
            if worker.exit_code not in (0, 143):
                raise UserError(f"Process {number} {worker.state()}")

    def stop(self) -> None:
        if self._settings.dry_run:
            raise UserError("--dry-run has no command to print for --local --stop. Drop one of them.")
        for worker in self._workers:
            worker.ask_to_stop()
        for worker in self._workers:
            worker.wait()
        self.status()


def _train_command(settings: TrainSettings, cache: Path | None) -> str:
    values = {field: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    given = {field.name: value for field, value in values.items() if value != field.default}
    environment = ["env", *map("=".join, cache_variables(cache).items())] if cache else []
    return shlex.join([*environment, "tpu-tune", "train", *as_flags(given)])
