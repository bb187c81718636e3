"""Exporting a run. The weights stay on the host, so no accelerator is needed."""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_tune.checkpoints.exporters import hf_export, model_card, peft_export, preset_export
from tpu_tune.checkpoints.formats.peft_modules import BASE_FOLDER
from tpu_tune.checkpoints.merging import read_merged
from tpu_tune.checkpoints.opening import open_model, open_run
from tpu_tune.checkpoints.runs.run_folder import RunFolder
from tpu_tune.checkpoints.sources.hf_source import HfSource
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.commands import ExportSettings
from tpu_tune.config.parsing import PathLike, parse
from tpu_tune.console.display import say
from tpu_tune.errors import UserError
from tpu_tune.families import hf_id
from tpu_tune.sharding import hosts
from tpu_tune.storage.folders import cache_folder, whole_or_nothing
from tpu_tune.storage.places import Place


def export(run: PathLike, output: PathLike, **settings: Any) -> Any:
    """Writes the run's model to the new folder `output`, and gives that as a `Path`, or as text for gs://.

    Takes the settings of `tpu-tune export`. Of several hosts, the first writes and the others wait.
    """
    given = parse(ExportSettings, {"output": output, **settings})
    destination = Place.of(given.output)
    hosts.join(given, on_tpu=False)
    with hosts.together():
        if hosts.is_first():
            _export(RunFolder(run), destination, given)
    return destination.path or destination.name


def require_new(destination: Place) -> None:
    """The error never advises a removal: that may be the only copy of a run, or of its base model."""
    if destination.is_file() or destination.children():
        raise UserError(f"{destination} {_held_in(destination)}. Choose a new folder as --output.")


def _held_in(place: Place) -> str:
    if RunFolder(place.name).exists():
        return "holds a run"
    if {"config.json", "adapter_config.json"} & set(place.children()):
        return "holds a model"
    return "is not empty"


def require_nothing_lost(stored: StoredModel, drop_router_bias: bool) -> None:
    """Refuses to leave the routers' bias out unless that was asked for."""
    has_bias = bool(stored.model_config.experts and stored.model_config.experts.bias_rate)
    if has_bias and not drop_router_bias:
        raise UserError(
            "This run's routers have a bias, for which no file format of its family has a place. Without it, "
            "some tokens get other experts than in the run. Pass --drop-router-bias to accept that, or use "
            "the run itself as --model."
        )
    if drop_router_bias and not has_bias:
        raise UserError("--drop-router-bias is for a run with --router-bias-rate, and this is none. Drop it.")


@contextlib.contextmanager
def _written_to(destination: Place) -> Iterator[Path]:
    """A local folder to fill, which then becomes `destination` or is uploaded to it."""
    if destination.path:
        with whole_or_nothing(destination.path) as folder:
            yield folder
        return
    staged = Place(str(cache_folder("scratch") / uuid.uuid4().hex))
    try:
        with _written_to(staged) as folder:
            yield folder
        # Nothing loads without the configs, so they go last.
        staged.copy_to(destination, last=("config.json", "adapter_config.json"), replace=False)
    finally:
        staged.remove()


def _export(run_folder: RunFolder, destination: Place, given: ExportSettings) -> None:
    moved = open_model(given.model).source if given.model else None  # The run checks its weights.
    stored = open_run(run_folder, given.checkpoint, moved, given.use_ema)
    if given.format == "peft" and not stored.adapters:
        raise UserError(
            f"The run {run_folder} has fully tuned weights, which a PEFT adapter cannot hold. Use --format "
            "hf."
        )
    require_nothing_lost(stored, given.drop_router_bias)
    require_new(destination)
    source = stored.source
    facts = _card_facts(stored, run_folder, given)
    if "note" in facts:
        say(f"{facts['note']} Eval with --quantize none gives this export's loss.")
    with _written_to(destination) as folder:
        if given.format == "keras-hub":
            dtype = given.dtype or source.dtype
            read = functools.partial(read_merged, stored, dtype=dtype)
            backbone = preset_export.write_preset(folder, source, read, dtype, stored.chat_tokenizer())
            say(f"The preset is a {backbone}.")
        elif given.format == "hf":
            _write_hf(folder, stored, given.dtype or source.dtype)
        else:
            base = (given.base, None) if given.base else _adapter_base(folder, destination, stored)
            peft_export.write_adapter(
                folder, source.as_hf()[0], stored.model_config, stored.read, given.dtype or "float32", base
            )
            hf_export.write_tokenizer(folder, source, stored.chat_tokenizer())
        model_card.write_card(
            folder, given.format, source.name, _hub_id(stored)[0], facts, bool(stored.prompting.chat)
        )


def _write_hf(folder: Path, stored: StoredModel, dtype: str) -> None:
    source, read = stored.source, functools.partial(read_merged, stored, dtype=dtype)
    family, config = source.as_hf()
    positions = stored.model_config.max_positions
    if positions > source.model_config.max_positions:  # The run trained on longer rows.
        config = hf_export.with_positions(config, positions)
    hf_export.write_model(folder, source, (family, config), source.model_config, read, dtype)
    hf_export.write_tokenizer(folder, source, stored.chat_tokenizer())


def _hub_id(stored: StoredModel) -> tuple[str | None, str | None]:
    """The pretrained model's name and revision on the Hugging Face Hub, for transformers."""
    source = stored.source
    if not isinstance(source, HfSource):
        return hf_id(source.name), None
    if source.location.revision:
        return source.name, source.location.revision
    *_, repository, snapshots, commit = ("", "", *source.location.folder.parts)
    if snapshots == "snapshots" and repository.startswith("models--"):  # A folder in the Hub's cache.
        return repository.removeprefix("models--").replace("--", "/"), commit
    return None, None


def _adapter_base(folder: Path, destination: Place, stored: StoredModel) -> tuple[str, str | None]:
    """The name and revision of the adapters' base model. If transformers could load none, it is written."""
    source = stored.source
    is_edited = (source.location.folder / "config.json").read_bytes() != source.small_files["config.json"]
    if not (stored.tuned or is_edited):
        name, revision = _hub_id(stored)
        if name:
            return name, revision
        if isinstance(source, HfSource):
            source.tensors  # noqa: B018 (It fetches the weights, and checks that they are the run's.)
            return str(source.location.folder), None
    base = destination / BASE_FOLDER
    say(
        f"transformers cannot load the base that this adapter was trained on, so that goes into {base}. "
        "--base names one instead."
    )
    (folder / BASE_FOLDER).mkdir()
    bare = dataclasses.replace(
        stored, model_config=dataclasses.replace(stored.model_config, lora=None), adapters=None
    )
    assert stored.run_settings
    training_dtype = stored.run_settings.dtype or "float32"
    dtype = training_dtype if stored.tuned else source.dtype
    _write_hf(folder / BASE_FOLDER, bare, dtype)
    return str(base), None


def _card_facts(stored: StoredModel, run: RunFolder, given: ExportSettings) -> dict[str, Any]:
    """What the model card says about the run."""
    settings, step = stored.run_settings, stored.step
    assert settings
    names = ("method", "lora_rank", "lora_alpha", "lora_targets", "seq_len", "batch_size", "learning_rate")
    facts = {
        "data": ", ".join(Path(name).name for name in settings.data),
        "system": stored.prompting.system,
        "prompt_template": stored.prompting.prompt_template,
        **{name: getattr(settings, name) for name in names},
        "step": step,
    }
    if not given.use_ema:  # The losses in the metrics are not those of the moving average.
        line = next((line for line in run.metrics() if line["step"] == step), {})
        facts |= {name: round(line[name], 4) for name in ("loss", "eval_loss") if line.get(name) is not None}
    if given.drop_router_bias:
        facts["left_out"] = "The routers' bias, with which it was trained and its losses were measured."
    if given.use_ema:
        facts["weights"] = "a moving average"
    if quantized := stored.model_config.quantize:
        verb = "are for" if given.format == "peft" else "are merged into"
        facts["note"] = (
            f"The adapters were trained on an {quantized} copy of the base, and {verb} its original weights."
        )
    return {name: value for name, value in facts.items() if value is not None}
