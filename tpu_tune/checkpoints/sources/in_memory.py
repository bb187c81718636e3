"""Takes a KerasHub model that is in memory, by having it save itself as a preset."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from tpu_tune.console.display import say
from tpu_tune.errors import UserError
from tpu_tune.families import TOKENIZER_CLASSES, recognize_preset
from tpu_tune.sharding.devices import keep_tensorflow_off_accelerators
from tpu_tune.storage.files import read_json, write_json
from tpu_tune.storage.folders import cache_folder


def is_keras_hub_model(model: Any) -> bool:
    return hasattr(model, "save_to_preset")


@contextlib.contextmanager
def scratch_folder(name: str) -> Iterator[Path]:
    """An empty folder for a model's files, which lasts for the context."""
    scratch = cache_folder("scratch")  # The usual temporary folder may be memory.
    with saving_explained():
        scratch.mkdir(parents=True, exist_ok=True)
        parent = tempfile.TemporaryDirectory(dir=scratch)
    with parent:
        (folder := Path(parent.name) / name).mkdir()
        yield folder


@contextlib.contextmanager
def saving_explained() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot save the model in {cache_folder('scratch')}: {error}. Free some space, or set "
            "XDG_CACHE_HOME."
        ) from None


@contextlib.contextmanager
def as_preset(model: Any, config_only: bool = False) -> Iterator[str]:
    """The folder of a KerasHub model as a preset, which lasts for the context."""
    keep_tensorflow_off_accelerators()
    config = keras.saving.serialize_keras_object(getattr(model, "backbone", model))
    recognize_preset(config, type(model).__name__)
    with scratch_folder("preset") as folder:
        with saving_explained():
            if config_only:
                write_json(folder / "config.json", config)
            else:
                say(
                    "Saving the KerasHub model as a preset. Naming a preset skips this, and its copy on "
                    "the devices."
                )
                model.save_to_preset(str(folder))
                _note_start_and_end(model, folder)
        yield str(folder)


def _note_start_and_end(model: Any, preset: Path) -> None:
    """KerasHub's `Llama3Tokenizer` takes any start and end tokens, but does not save them."""
    tokenizer = getattr(getattr(model, "preprocessor", None), "tokenizer", None)
    kind = TOKENIZER_CLASSES.get(type(tokenizer).__name__)
    if tokenizer is not None and kind and kind.takes_start_and_end:
        stored = read_json(preset / "tokenizer.json")
        stored["config"] |= {"bos_token": tokenizer.start_token, "eos_token": tokenizer.end_token}
        write_json(preset / "tokenizer.json", stored)
