"""Takes a KerasHub model that is in memory, by having it save itself as a preset."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from tpu_tune.console.display import say
from tpu_tune.errors import UserError
from tpu_tune.families import recognize_preset
from tpu_tune.sharding.devices import keep_tensorflow_off_accelerators
from tpu_tune.storage.files import write_json
from tpu_tune.storage.folders import cache_folder


def is_keras_hub_model(model: Any) -> bool:
    return hasattr(model, "save_to_preset")


@contextlib.contextmanager
def as_preset(model: Any, config_only: bool = False) -> Iterator[Any]:
    """Yields a name as it is. For a KerasHub model, yields a preset folder that lasts for the context."""
    if not is_keras_hub_model(model):
        yield model
        return
    keep_tensorflow_off_accelerators()
    config = keras.saving.serialize_keras_object(getattr(model, "backbone", model))
    recognize_preset(config, type(model).__name__)
    scratch = cache_folder("scratch")  # The usual temporary folder may be memory.
    with contextlib.ExitStack() as stack:
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))) / "preset"
            folder.mkdir()
            if config_only:
                write_json(folder / "config.json", config)
            else:
                say(
                    "Saving the KerasHub model as a preset. Naming a preset skips this, and its copy on "
                    "the devices."
                )
                model.save_to_preset(str(folder))
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Cannot save the model in {scratch}: {error}. Free some space, or set XDG_CACHE_HOME."
            ) from None
        yield str(folder)
