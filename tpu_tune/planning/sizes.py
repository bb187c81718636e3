"""The spec of a model that is only to be planned or laid out."""

from tpu_tune.families.known import known_spec
from tpu_tune.files import user_path
from tpu_tune.model.spec import Spec
from tpu_tune.settings import Step
from tpu_tune.train.stored import open_model


def spec_of(model: str, checkpoint: Step | None, use_ema: bool = False) -> Spec:
    """Built-in sizes serve a gated model, unless a folder has its name."""
    known = None if checkpoint or use_ema or user_path(model).exists() else known_spec(model)
    return known or open_model(model, checkpoint, use_ema).spec
