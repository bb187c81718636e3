"""Messages for people. Text from users and files is never read as markup or terminal codes."""

import contextlib
import os
import re
import sys
import threading
from typing import Any

from tpu_tune.console.spelling import for_the_caller
from tpu_tune.errors import shortened

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

quiet = threading.Event()
"""Set on every host but the first, so that a job prints each message once."""


def printable(text: str) -> str:
    """`text` with control characters, other than tab and newline, written as escapes."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: object) -> None:
    """Reports progress on stderr, which leaves stdout to results."""
    if not sys.stderr or quiet.is_set():
        return
    text = for_the_caller(shortened(str(message)))
    with contextlib.suppress(OSError):  # A lost terminal or a full disk must not keep a run from saving.
        print(printable(text), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def byte_size(count: float) -> str:
    if count < 2**10:
        return f"{count:.0f} B"
    if count < 2**20:
        return f"{count / 2**10:.1f} KiB"
    if count < 2**30:
        return f"{count / 2**20:.1f} MiB"
    return f"{count / 2**30:.2f} GiB"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def in_notebook() -> bool:
    """Whether someone can see HTML here. When Kaggle runs a saved version, they see only the log."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    has_kernel = get_ipython is not None and hasattr(get_ipython(), "kernel")
    is_saved_version = os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"
    return has_kernel and not is_saved_version and not quiet.is_set()


class NotebookOutput:
    """An area of a notebook's cell for HTML, which each `show` replaces."""

    def __init__(self) -> None:
        self._handle: Any = None

    @property
    def is_shown(self) -> bool:
        return self._handle is not None

    def show(self, markup: str) -> None:
        from IPython.display import display

        content = {"text/html": markup}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = display(content, raw=True, display_id=True)
