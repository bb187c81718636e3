"""Reaches Google Cloud Storage, with the credentials that Google's libraries find."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from tpu_tune.errors import UserError

PREFIX = "gs://"


def is_bucket(name: object) -> bool:
    return str(name).startswith(PREFIX)


def choose_clients() -> None:
    """Selects plain gcsfs, also for Orbax, which would otherwise use TensorFlow where it is installed."""
    os.environ.setdefault("EPATH_USE_TF", "0")
    # The experimental client asks a second service about each bucket, which needs more permissions.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")


def filesystem() -> Any:
    """With no cache of listings, since other hosts write to the same folders."""
    choose_clients()
    import fsspec

    return fsspec.filesystem("gs", use_listings_cache=False)


@contextlib.contextmanager
def explained(name: object) -> Iterator[None]:
    """Turns any failure to reach `name` into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # gcsfs, aiohttp and google-auth each have their own.
        reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"Cannot use {name}: {type(error).__name__}: {reason}. Check the "
            "name, and that this machine's service account, or `gcloud auth application-default login`, "
            "gives access."
        ) from None
