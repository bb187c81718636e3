"""Takes earlier runs off the devices, since `run = finetune(...)` would otherwise hold two models."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import jax

from tpu_tune.sharding import hosts

WORTH_COLLECTING = 2**25
"""Bytes on the devices. With fewer, a garbage collection is not worth its half a second."""

_HOLDERS: "weakref.WeakKeyDictionary[Any, Callable[[Any], None]]" = weakref.WeakKeyDictionary()


def release_on_demand(holder: Any, release: Callable[[Any], None]) -> None:
    """`release(holder)` is called whenever the devices are needed, for as long as `holder` lives."""
    _HOLDERS[holder] = release


def free_devices() -> None:
    _collect_garbage()  # First, so that a run which was dropped is not copied to the host.
    if hosts.count() == 1 and _HOLDERS:
        for holder, release in list(_HOLDERS.items()):
            release(holder)
        _collect_garbage()


def _collect_garbage() -> None:
    """A Keras model's layers refer to each other, so the arrays of one that was dropped wait for this."""
    if sum(array.nbytes for array in jax.live_arrays()) >= WORTH_COLLECTING:
        gc.collect()
