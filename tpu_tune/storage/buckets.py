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
    """Also for Orbax, whose paths would otherwise go through TensorFlow where that is installed."""
    os.environ.setdefault("EPATH_USE_TF", "0")
    # The experimental client asks a second service about each bucket, which needs more permissions.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")


def filesystem() -> Any:
    choose_clients()
    import fsspec

    return fsspec.filesystem("gs", use_listings_cache=False)


@contextlib.contextmanager
def explained(name: object) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # gcsfs, aiohttp and google-auth each have their own.
        raise UserError(
            f"Cannot use {name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}. Check the "
            "name, and that this machine's service account, or `gcloud auth application-default login`, "
            "gives access."
        ) from None
