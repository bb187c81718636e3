"""Writes a model as a KerasHub preset. KerasHub need not be installed."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tpu_tune import families
from tpu_tune.checkpoints.exporters import hf_export, preset_tokens
from tpu_tune.checkpoints.formats import h5_files, merges_header
from tpu_tune.checkpoints.formats.tokenizer_export import PresetTokenizerWriter, warn_if_split_differently
from tpu_tune.checkpoints.formats.tokenizer_import import read_class
from tpu_tune.checkpoints.sources.hf_source import HfSource
from tpu_tune.checkpoints.sources.preset_source import CONVERTERS, PresetSource
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.console.display import warn
from tpu_tune.data.chat import templates
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.preset import KerasHubFamily, serialized
from tpu_tune.families.common.towers import Towers
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import EMBEDDINGS, HEAD, parameter_count, weights
from tpu_tune.storage.files import read_json, write_json

_PROCESSOR_PARTS = {
    "preprocessor_config.json": "image_processor",
    "video_preprocessor_config.json": "video_processor",
}
"""The files in which some models keep parts of `processor_config.json`."""


def write_preset(
    folder: Path, stored: StoredModel, read: hf_export.ReadWeight, dtype: str, chat: Tokenizer | None
) -> str:
    """Gives the name of the backbone's class. `chat` is the tokenizer whose template to include, if any."""
    source = stored.source
    if isinstance(source, PresetSource):
        family, model_config = source.family, stored.merged_config
        config = preset_tokens.with_tables(source.config, source.model_config, model_config)
        for file in source.tokenizer_files:
            copy = folder / file.relative_to(source.config_location.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        if source.tokenizer_files:
            warn_if_split_differently(read_class(folder)[0])
    else:
        family, model_config, config = _converted(folder, stored)
        if not chat and source.has_tokenizer:
            own = source.tokenizer(Prompting())
            chat = own if own.has_own_template else None
    if family.generation_caveat:
        warn(f"KerasHub 0.32 {family.generation_caveat}. To generate, use --format hf.")
    if stored.prompting.added_tokens:
        preset_tokens.add_tokens(folder, stored.tokenizer())
    # Keras's own serializer would import TensorFlow.
    policy = {
        "module": "keras",
        "class_name": "DTypePolicy",
        "config": {"name": dtype},
        "registered_name": None,
    }
    config = config | {"config": config["config"] | {"dtype": policy}}
    write_json(folder / "config.json", config)
    if not (folder / "tokenizer.json").is_file():  # Or from_preset would look for one.
        task = serialized(
            config["class_name"].replace("Backbone", "CausalLM"), {"backbone": config, "preprocessor": None}
        )
        write_json(folder / "task.json", task)
    elif chat:
        (folder / templates.FILE).write_text(chat.template, encoding="utf-8")
    merges_header.write(folder)

    def read_untied(weight: Weight) -> Iterable[np.ndarray]:
        if weight.path == HEAD and stored.model_config.tied_head:
            return (table.T for table in read(weights(model_config)[EMBEDDINGS]))
        return read(weight)

    if isinstance(source, HfSource) and (spare := next(source.spare_tensors(dtype), None)):
        warn(
            f"a preset has no place for the multi-token prediction of {source.name}, so {spare[0]} and the "
            "rest of its tensors are left out. No logit depends on them, and --format hf keeps them."
        )
    untuned = _tower_variables(source, family.towers_of(config, source.name))
    h5_files.write_model(folder, hf_export.tensors(family.storage(model_config), read_untied, untuned, dtype))
    count = parameter_count(model_config)
    metadata = {"keras_version": keras.version(), "parameter_count": count, "tasks": ["CausalLM"]}
    write_json(folder / "metadata.json", metadata)
    return config["class_name"]


def _tower_variables(source: Source, towers: Towers | None) -> Iterable[tuple[str, np.ndarray]]:
    if towers:
        return towers.preset_tensors(source.untuned_tensors())
    if lost := next(source.untuned_tensors(), None):
        raise UserError(f"A preset has no place for {lost[0]} of {source.name}. Use --format hf.")
    return ()


def _converted(folder: Path, stored: StoredModel) -> tuple[KerasHubFamily, ModelConfig, dict[str, Any]]:
    """Chooses the backbone for a Hugging Face model, and writes its tokenizer and preprocessor."""
    source = stored.source
    tokenizer = stored.tokenizer() if source.has_tokenizer else None
    writer = tokenizer and PresetTokenizerWriter(tokenizer, source.config_location.folder / "tokenizer.model")
    classes = writer.classes if writer else []
    family, model_config, config = families.describe_preset(
        stored.merged_config, source.config["model_type"], classes
    )
    if family.towers and source.as_hf()[0].carried:
        hf_config = ConfigReader(source.config, f"config.json of {source.name}")
        config["config"] |= family.towers.backbone_fields(hf_config, model_config.hidden)
    if caveat := family.caveat(model_config):
        warn(f"KerasHub 0.32 {caveat}, so its logits will differ from the run's.")
    towers = family.towers_of(config, source.name)
    if towers and towers.CAVEAT:
        warn(f"KerasHub 0.32 {towers.CAVEAT}.")
    name = next((name for name in family.tokenizers if name in classes), None)
    if not (tokenizer and writer and name):
        usual = next(iter(family.tokenizers))
        warn(f"{source.name} has no tokenizer that a {usual} can hold, so the preset takes token ids.")
        return family, model_config, config
    fields: dict[str, Any] = {
        "tokenizer": writer.write(folder, writer.without_start(name)),
        "add_start_token": tokenizer.adds_start,
    }
    if towers:
        fields |= towers.preprocessor_fields(read_class(folder)[1], _hf_processor(source))
    for converter in fields.keys() & CONVERTERS:
        write_json(folder / f"{converter}.json", fields[converter])
    kind = config["class_name"].replace("Backbone", "CausalLMPreprocessor")
    write_json(folder / "preprocessor.json", serialized(kind, fields))
    return family, model_config, config


def _hf_processor(source: Source) -> ConfigReader:
    processor = source.optional_config("processor_config.json")
    files = (file for file in source.tokenizer_files if file.name in _PROCESSOR_PARTS)
    processor.set_defaults({_PROCESSOR_PARTS[file.name]: read_json(file) for file in files})
    return processor
