"""The config of a model that is only to be planned or laid out."""

from tpu_tune.checkpoints.opening import open_model
from tpu_tune.config.values import Step
from tpu_tune.families import known_config
from tpu_tune.model.config import ModelConfig
from tpu_tune.storage.files import user_path


def model_config_of(model: str, checkpoint: Step | None, use_ema: bool = False) -> ModelConfig:
    """Built-in sizes spare a gated model its download, unless a local folder has its name."""
    known = None if checkpoint or use_ema or user_path(model).exists() else known_config(model)
    return known or open_model(model, checkpoint, use_ema).model_config
