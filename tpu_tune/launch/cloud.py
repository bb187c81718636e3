"""Launches on an existing Cloud TPU VM, through gcloud.

No text of the user's is ever part of a remote command.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tpu_tune.config.commands import LaunchSettings
from tpu_tune.config.settings import TrainSettings
from tpu_tune.console.display import printable, say, warn
from tpu_tune.errors import UserError
from tpu_tune.launch import bundle, ssh_agent, worker
from tpu_tune.storage import buckets
from tpu_tune.storage.folders import cache_folder

_HOME = ".tpu-tune"
# A TPU VM's own Python is too old, so uv brings one. The caller's version suits the caller's pins.
_INSTALL = f"""set -e
trap 'rm -f ~/{bundle.NAME}' EXIT
mkdir -p ~/{_HOME} && chmod 700 ~/{_HOME} && cd ~/{_HOME}
flock -n lock true || {{ echo '{worker.BUSY}' >&2; exit 2; }}
rm -rf job && mkdir job && tar -xf ~/{bundle.NAME} -C job --no-same-owner
test -x tools/bin/uv || python3 -m pip install --quiet --target tools uv
tools/bin/uv venv -q --allow-existing --python {sys.version_info.major}.{sys.version_info.minor} venv
tools/bin/uv pip install -q --python venv/bin/python --reinstall-package tpu-tune -r job/requirements.txt"""

_MANUAL_START = "install tpu-tune[tpu] on every host, and run the same `tpu-tune train` on each"
_SEVERAL_SLICES = f"launch reaches one slice only. For several, {_MANUAL_START}, with an --output in gs://."
_NOT_FOUND = (
    "Check the name, the zone and the project. launch cannot reach v7x and later, which are Compute Engine "
    f"instances that `gcloud compute tpus tpu-vm` does not serve. There, {_MANUAL_START}."
)
_TRY_AGAIN = "Correct that, and run the same command again."


class CloudLauncher:
    def __init__(self, settings: LaunchSettings) -> None:
        self._settings = settings
        self._name = str(settings.tpu_name)
        if re.search("^-|[:/]", self._name):  # gcloud would take it for a flag or a path.
            raise UserError(
                f"'{self._name}' cannot be a TPU's name. `gcloud compute tpus tpu-vm list` has the names."
            )
        if "," in self._name:
            raise UserError(f"--tpu-name names several TPUs. {_SEVERAL_SLICES}")
        if not (settings.dry_run or shutil.which("gcloud")):
            raise UserError("launch needs gcloud. Install the Google Cloud CLI, and run: gcloud auth login")
        self._location_flags = [f"--zone={settings.zone}"]
        if settings.project:
            self._location_flags.append(f"--project={settings.project}")
        self._ssh_flags = list(self._location_flags)
        if settings.internal_ip:
            self._ssh_flags.append("--internal-ip")

    def launch(self, settings: TrainSettings, credentials: dict[str, str]) -> None:
        settings, files = bundle.local_inputs(settings)
        workers = "WORKERS"  # What a dry run prints for their number.
        if about := self._describe():
            if about.get("multisliceNode"):  # Alone, it would wait for the other slices.
                raise UserError(f"The TPU {self._name} is one of several slices. {_SEVERAL_SLICES}")
            workers = str(len(about["networkEndpoints"]))
            if workers != "1":
                ssh_agent.require_key(["ssh", self._name, *self._ssh_flags, "--command=true"])
        if not buckets.is_bucket(settings.output):
            warn(
                f"{settings.output} is a path on the TPU's workers, and their own disks go when the TPU "
                "does. Prefer gs://."
            )
        cache_folder("scratch").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_folder("scratch")) as scratch:
            if not self._settings.dry_run:
                bundle.write_bundle(Path(scratch), settings, files, self._settings.cache_dir)
                bundle.write_credentials(Path(scratch), credentials)
            self._copy(f"Copying tpu-tune, the config and {len(files):,} file(s)", scratch, bundle.NAME, "")
            self._ssh("Installing", _INSTALL)
            self._run_action(
                "Checking that every worker can write the output and the cache", "check_writable"
            )
            self._run_action("Checking that they share it", "check_shared", workers)
            if credentials:
                self._copy(
                    f"Passing on {', '.join(credentials)}", scratch, worker.CREDENTIALS, f"{_HOME}/job/"
                )
        self._run_action("Starting the run", "start")
        if not self._settings.dry_run:
            where = shlex.join(["--tpu-name", self._name, *self._ssh_flags])
            say(f"The run has started. Next: tpu-tune launch {where} with --logs, --status or --stop")

    def status(self) -> None:
        self._describe()
        self._run_action("Asking the workers", "status")

    def logs(self) -> None:
        self._run_action("Following worker 0", "logs", only_first=True)

    def stop(self) -> None:
        self._run_action("Having the run save and stop", "stop")

    def _describe(self) -> dict[str, Any] | None:
        """The TPU, which must be ready. None in a dry run."""
        arguments = ["describe", self._name, *self._location_flags, "--format=json"]
        answer = self._gcloud("Looking for the TPU", *arguments, capture=True, fix=_NOT_FOUND)
        if self._settings.dry_run:
            return None
        about = json.loads(answer)
        if about.get("state") != "READY":
            raise UserError(
                f"The TPU {self._name} is {about.get('state')}, not READY. Wait for it or start it. If it "
                "was preempted, delete it, create it again and launch again: the run resumes from its "
                "output, unless --overwrite is given."
            )
        return about

    def _run_action(self, doing: str, action: str, *arguments: str, only_first: bool = False) -> None:
        python = f"~/{_HOME}/venv/bin/python"
        missing = f"test -x {python} || {{ echo 'Nothing was launched on this worker.' >&2; exit 2; }}"
        command = " ".join([python, "-P -m", worker.__name__, action, f"~/{_HOME}", *arguments])
        self._ssh(doing, f"{missing}; {command}", only_first)

    def _ssh(self, doing: str, command: str, only_first: bool = False) -> None:
        workers = f"--worker={0 if only_first else 'all'}"
        self._gcloud(doing, "ssh", self._name, *self._ssh_flags, workers, f"--command={command}")

    def _copy(self, doing: str, folder: str, name: str, target: str) -> None:
        self._gcloud(
            doing, "scp", name, f"{self._name}:{target}{name}", *self._ssh_flags, "--worker=all", cwd=folder
        )

    def _gcloud(
        self,
        doing: str,
        *arguments: str,
        cwd: str | None = None,
        capture: bool = False,
        fix: str = _TRY_AGAIN,
    ) -> str:
        command = ["gcloud", "compute", "tpus", "tpu-vm", *arguments]
        if self._settings.dry_run:
            print(printable(f"# {doing}\n{shlex.join(command)}"))
            return ""
        say(f"{doing}.")
        done = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE if capture else None, text=True)
        if done.returncode:
            raise UserError(f"{doing} failed, for the reason above. {fix}")
        return done.stdout
