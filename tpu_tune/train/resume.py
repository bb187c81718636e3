"""Decides whether a command continues the run in its output folder."""

import dataclasses
from typing import Any

from tpu_tune.errors import UserError
from tpu_tune.parsing import flag, flag_value
from tpu_tune.settings import ChatSettings, ReadSettings, TrainSettings
from tpu_tune.train.run_folder import RunFolder
from tpu_tune.train.stored import StoredModel, open_model, open_run

# These change where or how long a run computes, or what it reports, but not its steps so far.
# The data is compared by its tokens and the model by its weights, and not by their paths.
_FREE = {
    *("device", "simulate", "mesh", "layout", "microbatch_size", "recompute", "migrate_every"),
    *("steps", "epochs", "checkpoint_every", "eval_data", "eval_every", "output", "profile"),
    *("model", "data", *ReadSettings.__dataclass_fields__, *ChatSettings.__dataclass_fields__),
}


def continued(settings: TrainSettings, stored: TrainSettings) -> TrainSettings:
    """`settings` with the stored run's values in place of defaults. Refuses any that differ from them."""
    kept: dict[str, Any] = {}
    differences = []
    for name in (field.name for field in dataclasses.fields(settings) if field.name not in _FREE):
        now, before = getattr(settings, name), getattr(stored, name)
        if now is not None and now != before:
            differences.append(f"{flag(name)} was {_shown(before)} and is now {_shown(now)}")
        kept[name] = before
    if differences:
        raise refusal(settings, "; ".join(differences))
    if not (settings.steps or settings.epochs):
        kept["steps"] = stored.steps
    return dataclasses.replace(settings, **kept)


def reopened(folder: RunFolder, settings: TrainSettings) -> StoredModel:
    """The run, on the pretrained weights that `settings` name if they are the same ones in another place."""
    before, record = folder.read()
    if settings.model == before.model:
        return open_run(folder)
    named = open_model(settings.model, settings.checkpoint)
    if named.tuned or named.adapters or named.source.fingerprint != record.source_sha256:
        raise refusal(settings, f"--model was {before.model} and is now {settings.model}")
    return open_run(folder, source=None if record.source == folder.OWN_SOURCE else named.source)


def refusal(settings: TrainSettings, difference: str) -> UserError:
    return UserError(
        f"{settings.output} holds a different run: {difference}. Undo the change to resume that run, or "
        "choose another --output to start a new one."
    )


def _shown(value: Any) -> str:
    return "not set" if value is None else flag_value(value)
