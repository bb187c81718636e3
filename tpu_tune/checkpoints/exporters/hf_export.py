"""Writes a model in Hugging Face's format."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from tpu_tune.checkpoints.formats import safetensors_files
from tpu_tune.checkpoints.sources.hf_source import untied
from tpu_tune.checkpoints.sources.preset_source import PresetSource
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.data.chat import templates
from tpu_tune.data.tokenization import added_tokens
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.families.common.hf import HfFamily, with_rope_theta
from tpu_tune.families.common.stored_tensors import StoredTensor
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Weight
from tpu_tune.storage.files import read_json, write_json

ReadWeight = Callable[[Weight], Iterable[np.ndarray]]
"""Gives a weight's array for each layer."""


def tensors(
    storage: list[StoredTensor], read: ReadWeight, untuned: Iterable[tuple[str, np.ndarray]], dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    """A model's tensors in `dtype`, one at a time, named and shaped as `storage` says."""
    for stored in storage:
        for layer, *arrays in zip(stored.layers, *map(read, stored.parts), strict=True):
            cast = [np.asarray(array, jnp.dtype(dtype)) for array in arrays]
            yield from zip(stored.names(layer), stored.tensors(cast), strict=True)
    yield from ((name, np.ascontiguousarray(array, jnp.dtype(dtype))) for name, array in untuned)


def write_model(
    folder: Path,
    source: Source,
    family_and_config: tuple[HfFamily, dict[str, Any]],
    model_config: ModelConfig,
    read: ReadWeight,
    dtype: str,
) -> None:
    """The weights and config of a model made from `source`."""
    family, config = family_and_config
    safetensors_files.write_model(
        folder, tensors(family.storage(model_config), read, source.untuned_tensors(), dtype)
    )
    write_json(folder / "config.json", _with_dtype(with_rope_theta(config, model_config), dtype))
    if isinstance(source, PresetSource) and source.vision_tower:
        write_json(folder / "preprocessor_config.json", source.vision_tower.image_processor())


def with_positions(config: dict[str, Any], count: int) -> dict[str, Any]:
    if config.get("text_config"):
        return config | {"text_config": with_positions(config["text_config"], count)}
    return config | {"max_position_embeddings": count}


def family_and_config(stored: StoredModel) -> tuple[HfFamily, dict[str, Any]]:
    """The source's family and config.json, for `stored.merged_config`."""
    family, config = stored.source.as_hf()
    old, new = stored.source.model_config, stored.merged_config
    if new.vocab != old.vocab:
        for_text = (
            {"text_config": config["text_config"] | {"vocab_size": new.vocab}} if family.text_config else {}
        )
        config = config | (for_text or {"vocab_size": new.vocab})
    return family, untied(config) if old.tied_head and not new.tied_head else config


def write_tokenizer_of(folder: Path, stored: StoredModel) -> None:
    """With the chat template and the tokens that the model was tuned with."""
    write_tokenizer(folder, stored.source, stored.chat_tokenizer())
    if stored.prompting.added_tokens:
        added_tokens.write(folder, stored.tokenizer().backend, stored.prompting.added_tokens)


def write_tokenizer(folder: Path, source: Source, chat: Tokenizer | None) -> None:
    """Copies the source's tokenizer. After training on chats, adds the template and end token they used."""
    new_templates = chat.named_templates if chat and not chat.has_own_template else {}
    is_base = not chat and source.chat is False  # A base model's export gets no chat template.
    for file in source.hf_tokenizer_files:
        if file.suffix != ".jinja" or not (is_base or new_templates):
            copy = folder / file.relative_to(source.hf_tokenizer_files[0].parent)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    for name, template in new_templates.items():
        file = folder / templates.file_of(name)
        file.parent.mkdir(exist_ok=True)
        file.write_text(template, encoding="utf-8")
    _repeat_template_in_config(folder)
    generation_config = source.generation_config
    if chat and set(chat.stop_ids) != set(source.end_ids):
        generation_config["eos_token_id"] = chat.stop_ids
    write_json(folder / "generation_config.json", generation_config)


def _repeat_template_in_config(folder: Path) -> None:
    """transformers prefers the Jinja file, but Ollama reads only tokenizer_config.json."""
    if (folder / templates.FILE).is_file():
        file = folder / "tokenizer_config.json"
        config = read_json(file) if file.is_file() else {}
        write_json(file, config | {"chat_template": (folder / templates.FILE).read_text(encoding="utf-8")})


def _with_dtype(config: dict[str, Any], dtype: str, is_tower: bool = False) -> dict[str, Any]:
    """Sets the dtype under the key that the config uses, also in its text and vision configs."""
    spellings = [key for key in ("torch_dtype", "dtype") if key in config]
    if not (spellings or is_tower):
        spellings = ["torch_dtype"]
    towers = {
        key: _with_dtype(config[key], dtype, is_tower=True)
        for key in ("text_config", "vision_config")
        if config.get(key)
    }
    return config | towers | dict.fromkeys(spellings, dtype)
