"""What `export` and `grow` check before they write a model."""

from tpu_tune.checkpoints.runs.run_folder import RunFolder
from tpu_tune.checkpoints.stored import StoredModel
from tpu_tune.errors import UserError
from tpu_tune.storage.places import Place


def require_new(destination: Place) -> None:
    """Never advises a removal: what lies there may be the only copy of a run, or the model that one needs."""
    if destination.is_file() or destination.children():
        raise UserError(f"{destination} {_held_in(destination)}. Choose a new folder as --output.")


def _held_in(place: Place) -> str:
    if RunFolder(place.name).exists():
        return "holds a run"
    if {"config.json", "adapter_config.json"} & set(place.children()):
        return "holds a model"
    return "is not empty"


def require_nothing_lost(stored: StoredModel, drop_router_bias: bool) -> None:
    has_bias = bool(stored.model_config.experts and stored.model_config.experts.bias_rate)
    if has_bias and not drop_router_bias:
        raise UserError(
            "This run's routers have a bias, for which no file format of its family has a place. Without it, "
            "some tokens get other experts than in the run. Pass --drop-router-bias to accept that, or use "
            "the run itself as --model."
        )
    if drop_router_bias and not has_bias:
        raise UserError("--drop-router-bias is for a run with --router-bias-rate, and this is none. Drop it.")
