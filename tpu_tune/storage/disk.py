"""Checks that a download fits its cache, before any of it is fetched."""

import shutil
from pathlib import Path

from tpu_tune.console.display import byte_size
from tpu_tune.errors import UserError


def space_fix(variable: str) -> str:
    """What to do about a full cache. `variable` is the environment variable that moves it."""
    return f"Free some space, or move the cache to a larger disk with {variable} (for launch, --cache-dir)."


def nearest_existing(folder: Path) -> Path:
    """`folder` if it exists, or else its nearest parent that does."""
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def require_download_space(name: str, missing_bytes: int, folder: Path, variable: str) -> None:
    """`folder` need not exist yet."""
    free = shutil.disk_usage(nearest_existing(folder)).free
    if missing_bytes > free:
        raise UserError(
            f"{name} has {byte_size(missing_bytes)} left to download, and {folder} has {byte_size(free)} "
            f"free. {space_fix(variable)}"
        )
