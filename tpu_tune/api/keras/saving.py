"""The backbone in a `.keras` or `.weights.h5` file. It holds no mesh, so it loads on any.

The config has the source's config.json and what tuning changed. The weights are whole arrays under their
paths, and the assets are the tokenizer's files.
"""

import contextlib
import contextvars
import dataclasses
import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import keras

from tpu_tune.api.inference_setup import inference_setup
from tpu_tune.checkpoints.opening import open_source
from tpu_tune.checkpoints.runs import source_files
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.parsing import flag
from tpu_tune.config.settings import LoadSettings
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.errors import UserError
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.lora import Lora
from tpu_tune.model.weight_table import TOKEN_ROWS
from tpu_tune.sharding import hosts
from tpu_tune.sharding.distribution import parse_with_distribution
from tpu_tune.sharding.layout import Layout
from tpu_tune.storage.files import user_path

_VERSION = 1
_LORA_SCALE = "lora_scale"
"""Stored beside the adapters, which give another model under another scale."""
_ROUTING = ("balance_weight", "z_weight", "bias_rate")
_load_settings: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar(
    "load", default=None
)


def is_keras_file(model: Any) -> bool:
    return isinstance(model, str | Path) and str(model).endswith(".keras") and not Path(model).is_dir()


def load_file(name: str | Path, settings: Mapping[str, Any]) -> keras.Model:
    """`keras.saving.load_model` in safe mode, with the settings of `tpu_tune.load`."""
    path = user_path(name)
    for setting in ("checkpoint", "use_ema", "quantize"):
        if settings.get(setting):
            raise UserError(f"{flag(setting)} does not apply to a .keras file, which loads as it was saved.")
    if not path.is_file():
        raise UserError(f"The file {name} does not exist. Give the path that the model was saved to.")
    try:
        with zipfile.ZipFile(path) as archive, archive.open("config.json") as config:
            is_ours = b'"tpu_tune>Backbone"' in config.read(2**26)
    except (zipfile.BadZipFile, KeyError):
        raise UserError(f"{name} is not a whole .keras file. Save or copy it again.") from None
    if not is_ours:
        raise UserError(
            f"{name} holds no model of tpu-tune's. If it is KerasHub's, open it with "
            "keras.saving.load_model, and give that model to tpu_tune.load."
        )
    with _loading_with(settings):
        try:
            return keras.saving.load_model(path, safe_mode=True)
        except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
            raise (
                error if isinstance(error, UserError) else UserError(f"Cannot load {name}: {error}")
            ) from None


@contextlib.contextmanager
def _loading_with(settings: Mapping[str, Any]) -> Iterator[None]:
    """Keras passes no arguments on to `from_config`."""
    token = _load_settings.set(settings)
    try:
        yield
    finally:
        _load_settings.reset(token)


def describe(backbone: Any) -> dict[str, Any]:
    """The backbone's Keras config."""
    source = backbone.stored.source
    return {
        "format_version": _VERSION,
        "source": _without_parents(source.name),
        "revision": source.location.revision,
        "source_config": json.dumps(source.config),  # As text, or Keras would read a preset's as a layer.
        "changes": json.dumps(_changes(backbone.model_config, source.model_config)),
        "prompting": json.dumps(dataclasses.asdict(backbone.stored.prompting)),
        "compute_dtype": backbone.execution.dtype,
        "float32": [v.path for v in backbone.weights if v.dtype == "float32" != backbone.execution.dtype],
        "frozen_layers": [layer.name for layer in (backbone, *backbone.layers) if not layer.trainable],
        "frozen": [variable.path for variable in backbone.weights if not variable.trainable],
    }


def _without_parents(name: str) -> str:
    """A folder's path is private. Its own name stays, since that can tell a preset's chat format."""
    if not Path(name).is_absolute():
        return name
    return f"/.../{next(part for part in reversed(name.split('/')) if not part.isdecimal())}"


def empty_model(config: Mapping[str, Any]) -> tuple[StoredModel, Execution, Layout, dict[str, jax.Array]]:
    """What a backbone is made from, with zeros for weights and no tokenizer yet."""
    if config.get("format_version") != _VERSION:
        raise UserError(
            "This model was saved in a format that is not version 1. Upgrade tpu-tune to read it."
        )
    source = _source({"config.json": config["source_config"].encode()}, config["source"], config["revision"])
    model_config = _changed(source.model_config, json.loads(config["changes"]))
    stored = StoredModel(source, model_config, prompting=Prompting(**json.loads(config["prompting"])))
    given = {"model": source.name, **(_load_settings.get() or {})}
    given["dtype"] = given.get("dtype") or config["compute_dtype"]
    settings, arranged = parse_with_distribution(LoadSettings, given)
    execution, layout = inference_setup(settings, stored, rows=None, arranged=arranged)
    zeros = {
        path: jnp.zeros(
            like.shape, "float32" if path in config["float32"] else like.dtype, device=like.sharding
        )
        for path, like in layout.arrays.items()
    }
    return stored, execution, layout, zeros


def restore_trainable(backbone: Any, config: Mapping[str, Any]) -> None:
    for layer in (backbone, *backbone.layers):
        layer.trainable = layer.name not in config["frozen_layers"]
    for variable in backbone.weights:
        variable.trainable = variable.path not in config["frozen"]


def save_variables(variables: Mapping[str, Any], lora: Lora | None, store: Any) -> None:
    if hosts.count() > 1:
        raise UserError(
            "Keras cannot save arrays that lie on several hosts. Use tpu_tune.export(model, folder), or "
            "train with tpu_tune.finetune, which writes checkpoints from every host."
        )
    for path, variable in variables.items():
        # Read from a new array, since JAX would keep the host's copy for as long as the weight lives.
        store[_key(path)] = jnp.array(variable.value, _in_file(variable), copy=True)
    if lora:
        store[_LORA_SCALE] = jnp.float32(lora.scale)


def load_variables(variables: Mapping[str, Any], lora: Lora | None, store: Any) -> None:
    wanted, found = set(map(_key, variables)), set(store.keys()) - {_LORA_SCALE}
    if not found:  # Also where Keras tries a second path to a backbone that did not load.
        raise UserError(
            "The file has no weights that fit this backbone. Load the file that was saved from this model, "
            "after the same call of backbone.enable_lora, if there was one."
        )
    if wanted != found:
        example = min(wanted ^ found)
        owner = "model" if example in wanted else "file"
        fix = "Load the file that was saved from this model."
        if all(".lora_" in key for key in wanted ^ found):
            fix = (
                "Call backbone.enable_lora just as the saved model did: with the same targets, or not at all."
            )
        elif wanted ^ found <= set(map(_key, TOKEN_ROWS.values())) and owner == "file":
            fix = (
                "Training gave the saved model rows of its own for some tokens. If fit did, for chat "
                "markers, call fit on the same data with epochs=0 first. A .keras file needs no such step."
            )
        raise UserError(f"Only the {owner} has {example.replace('.', '/')}. {fix}")
    for path, variable in variables.items():
        shape = store[_key(path)].shape
        if shape != tuple(variable.shape):
            raise UserError(
                f"{path} has the shape {shape} in the file, and {tuple(variable.shape)} in the model. "
                "Load the file that was saved from this model, with the same LoRA rank."
            )
    if lora and not math.isclose(scale := float(store[_LORA_SCALE][()]), lora.scale, rel_tol=1e-6):
        raise UserError(
            f"The file's adapters were trained with a scale of {scale:g}, and this model's have "
            f"{lora.scale:g}. Give enable_lora the saved model's lora_alpha and use_rslora."
        )
    for path, variable in variables.items():
        variable.assign(store[_key(path)])


def save_source_files(stored: StoredModel, folder: str) -> None:
    for name, content in stored.source.small_files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def with_source_files(stored: StoredModel, folder: str | None) -> StoredModel:
    if folder is None:
        raise UserError("The file lacks its assets, which hold the tokenizer. Save or copy it again.")
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    files["config.json"] = json.dumps(stored.source.config).encode()
    source = _source(files, stored.source.name, stored.source.location.revision)
    return dataclasses.replace(stored, source=source)


def _source(files: Mapping[str, bytes], name: str, revision: str | None) -> Source:
    """One without weights, under the name of the one that was saved. Nothing is fetched from there."""
    location = source_files.in_cache(files)
    location.name, location.revision = name, revision
    return open_source(location)


def _changes(config: ModelConfig, pretrained: ModelConfig) -> dict[str, Any]:
    """The fields that tuning has changed, as plain data."""
    names = [field.name for field in dataclasses.fields(config) if field.name != "layers"]
    changes = {
        name: getattr(config, name) for name in names if getattr(config, name) != getattr(pretrained, name)
    }
    if config.lora:
        changes["lora"] = dataclasses.asdict(config.lora)
    if config.experts:
        changes["routing"] = {name: getattr(config.experts, name) for name in _ROUTING}
    return changes


def _changed(pretrained: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    def with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

    fields = with_tuples(changes)
    if "lora" in fields:
        fields["lora"] = Lora(**with_tuples(fields["lora"]))
    if pretrained.experts:
        pretrained = pretrained.with_experts(dataclasses.replace(pretrained.experts, **fields.pop("routing")))
    return dataclasses.replace(pretrained, **fields)


def _key(path: str) -> str:
    return path.replace("/", ".")


def _in_file(variable: Any) -> Any:
    return jnp.dtype("int8" if variable.dtype == "int4" else variable.dtype)
