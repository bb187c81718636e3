"""Writes the file of --log-samples: each example's prompts, the model's responses, and its scores."""

import json
import os
from typing import Any

from lm_eval.utils import handle_non_serializable

from tpu_tune.errors import UserError
from tpu_tune.sharding import hosts
from tpu_tune.storage.files import user_path


def check(name: str | None) -> None:
    """Refuses a place that `write` could not use, before the work is done."""
    if not (name and hosts.is_first()):
        return
    path = user_path(name)
    if path.exists():
        raise UserError(f"{path} exists. Give --log-samples a new file, or delete that one.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UserError(f"Cannot write {name}. Give --log-samples a file in a local folder that exists.")


def write(name: str | None, samples: dict[str, list[dict[str, Any]]]) -> None:
    """`samples` are the harness's own, by task."""
    if not (name and hosts.is_first()):
        return
    try:
        with user_path(name).open("w", encoding="utf-8") as file:
            for task, of_task in samples.items():
                for sample in of_task:
                    print(json.dumps({"task": task, **sample}, default=handle_non_serializable), file=file)
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}. Give --log-samples another place.") from None
