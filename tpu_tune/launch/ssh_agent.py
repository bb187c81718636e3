"""Checks the SSH agent, which gcloud needs for several workers: it cannot ask each for a passphrase."""

import shlex
import shutil
import subprocess
from collections.abc import Sequence

from tpu_tune.console.display import warn
from tpu_tune.errors import UserError
from tpu_tune.storage.files import read_text, user_path

_KEY = "~/.ssh/google_compute_engine"


def require_key(first_contact: Sequence[str]) -> None:
    """Refuses what gcloud would refuse or stall on, before anything is packed.

    `first_contact` are the arguments with which gcloud reaches one worker, and makes its key on the way.
    """
    need = "To copy to several workers, gcloud needs its key in the SSH agent"
    public = user_path(f"{_KEY}.pub")
    if not public.is_file():
        make = shlex.join(["gcloud", "compute", "tpus", "tpu-vm", *first_contact])
        raise UserError(f"{need}, and it has no key yet. Run: {make} && ssh-add {_KEY}")
    loaded = _agent_keys()
    if not loaded:  # gcloud goes on then, which works with a key that has no passphrase.
        warn(
            f'{need}, and no agent holds a key. If the copy stalls, run: eval "$(ssh-agent)"; ssh-add {_KEY}'
        )
    elif read_text(public).split()[:2] not in loaded:
        raise UserError(f"{need}. Run: ssh-add {_KEY}")


def _agent_keys() -> list[list[str]]:
    """The type and the public part of each."""
    if not shutil.which("ssh-add"):
        return []
    listed = subprocess.run(["ssh-add", "-L"], capture_output=True, text=True, errors="replace")
    return [] if listed.returncode else [line.split()[:2] for line in listed.stdout.splitlines()]
