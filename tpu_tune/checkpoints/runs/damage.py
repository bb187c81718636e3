"""Tells a checkpoint that is proven damaged from one that could not be read this time."""

import contextlib
import re
from collections.abc import Iterator

from tpu_tune.errors import UserError
from tpu_tune.sharding import hosts
from tpu_tune.storage.places import Place

# tensorstore raises ValueError for everything, so only its text tells: a status for a failed checksum, a
# missing file or a short one, or the place at which bytes that did arrive could not be unpacked.
_BAD_FILE = re.compile(r"^(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE): |; at uncompressed byte \d")
# A lost disk is NOT_FOUND too, and unpacking can run out of memory.
_MACHINE_FAULT = re.compile(r"os_error_code|not enough memory")
_DEBUG_DETAILS = re.compile(r" \[(source locations|tensorstore_spec).*", re.DOTALL)


class DamagedCheckpoint(UserError):
    """A checksum differs, or a file is missing, cut or garbled. Only this makes a resume fall back."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem} Copy it again, or name an earlier step with --checkpoint."


def damaged(folder: Place, cause: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"The checkpoint {folder} is damaged: {cause}.")


@contextlib.contextmanager
def explained(folder: Place) -> Iterator[None]:
    """Turns an error in reading the checkpoint in `folder` into `DamagedCheckpoint` or a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        text = _DEBUG_DETAILS.sub("", str(error))
        if isinstance(error, ValueError) and _proves_damage(str(error)):
            raise damaged(folder, text) from None
        raise UserError(
            f"Cannot read the checkpoint {folder}: {type(error).__name__}: {text}. It is left as it is. "
            "Check the access, the network and the free memory, and try again."
        ) from None


def _proves_damage(message: str) -> bool:
    return bool(_BAD_FILE.search(message)) and not _MACHINE_FAULT.search(message)


@contextlib.contextmanager
def reading_together() -> Iterator[None]:
    """As `hosts.together`, but damage on one host raises `DamagedCheckpoint` on all, so all fall back alike.

    Any other error on any host takes precedence.
    """
    own = None
    with hosts.together():
        try:
            yield
        except DamagedCheckpoint as error:
            own = error.problem
    for problem in hosts.gather(own):
        if problem:
            raise DamagedCheckpoint(problem)
