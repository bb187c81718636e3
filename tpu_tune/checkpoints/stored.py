"""What `--model` names: a pretrained source, with an adapter or a run's checkpoint on top."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tpu_tune.checkpoints.exporters import rounding
from tpu_tune.checkpoints.runs import source_files
from tpu_tune.checkpoints.runs.checkpoints import Checkpoint, find_checkpoint
from tpu_tune.checkpoints.runs.run_folder import RunFolder, RunRecord
from tpu_tune.checkpoints.sources.hf_source import HfSource
from tpu_tune.checkpoints.sources.location import Location
from tpu_tune.checkpoints.sources.peft_source import PeftAdapter
from tpu_tune.checkpoints.sources.placing import place
from tpu_tune.checkpoints.sources.preset_source import PresetSource
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.config.settings import ChatSettings, MethodSettings, ModelSettings, TrainSettings
from tpu_tune.config.values import Step
from tpu_tune.console.display import say
from tpu_tune.data.batching.corpus import Corpus
from tpu_tune.data.chat import templates
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.model import lora, multi_token
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.moe import ROUTER_BIAS
from tpu_tune.model.lora import Lora
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import trained_paths, weights
from tpu_tune.ops.quantized import SCALES, LazyQuantized
from tpu_tune.storage.files import read_json
from tpu_tune.storage.folders import key_of


@dataclass(frozen=True)
class StoredModel:
    source: Source
    model_config: ModelConfig
    tuned: Checkpoint | None = None
    """Holds every weight, in place of the source's."""
    adapters: Checkpoint | PeftAdapter | None = None
    prompting: Prompting = Prompting()
    run_settings: TrainSettings | None = None
    step: int | None = None

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return self.source.tokenizer(self.prompting)

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to `after`, or their numbers if the model has no tokenizer."""
        if not self.source.has_tokenizer:
            return "".join(f" {i}" for i in ids)
        return self.tokenizer().decode(ids, after)

    def chat_tokenizer(self) -> Tokenizer | None:
        """The tokenizer, if an export has to carry its template and end token."""
        return self.tokenizer() if self.prompting.chat or self.prompting.chat_template else None

    @property
    def dropouts(self) -> list[str]:
        return self.source.dropouts + (
            self.adapters.dropouts if isinstance(self.adapters, PeftAdapter) else []
        )

    def with_chats(self, settings: ChatSettings) -> "StoredModel":
        """With the template and system message that `settings` give, and a date if it has none yet."""
        changed: dict[str, Any] = {
            "template_date": self.prompting.template_date or str(datetime.date.today())
        }
        if settings.system:
            changed |= {"system": settings.system, "chat": True}
        if settings.chat_template:
            changed |= {"chat_template": templates.named(settings.chat_template), "chat": True}
            if changed["chat_template"] != self.prompting.chat_template:
                changed["answer_opening"] = None
        return dataclasses.replace(self, prompting=dataclasses.replace(self.prompting, **changed))

    def detached(self) -> "StoredModel":
        """With a tokenizer that still loads once the run's folder is gone."""
        if not self.source.tokenizer_files:
            return self
        source = open_source(self.source.location, source_files.in_cache(self.source.small_files))
        source.expected_fingerprint = self.source.expected_fingerprint
        return dataclasses.replace(self, source=source)

    def read(self, weight: Weight) -> Iterable[np.ndarray]:
        """The stored weight on the host, block by block."""
        on_top = self.adapters if weight.path in trained_paths(self.model_config) else None
        return (on_top or self.tuned or self.source).read(weight)

    def read_for(self, weight: Weight, dtype: str) -> Iterable[np.ndarray]:
        """As `read`, but a cast of these blocks to `dtype` keeps what full tuning has changed."""
        blocks = self.read(weight)
        if not self.tuned or dtype == "float32":
            return blocks
        computed_in = self.tuned.facts().get("settings", {}).get("dtype")
        if computed_in == dtype and not self.tuned.use_ema:
            # Every step rounded these to nearest, so that is the model that was trained and evaluated.
            return (block.astype(dtype) for block in blocks)
        return rounding.stochastically(blocks, dtype, weight.path)

    def read_merged(self, weight: Weight, dtype: str) -> Iterable[np.ndarray]:
        """As `read_for`, with a kernel's adapters added to it."""
        adapters, kernels = self.model_config.lora, self.read_for(weight, dtype)
        if not (adapters and adapters.adapts(weight)):
            return kernels
        a, b = map(self.read, weight.adapters(adapters.rank))
        scale = adapters.scale
        merged = (lora.merged(weight, *parts, scale=scale) for parts in zip(kernels, a, b, strict=True))
        return rounding.stochastically(merged, dtype, f"{weight.prefix}/{weight.module}/merged")

    def load(
        self,
        model_config: ModelConfig,
        targets: Mapping[str, jax.ShapeDtypeStruct],
        seed: int = 0,
        order: Callable[[int], np.ndarray] | None = None,
    ) -> dict[str, jax.Array]:
        """The `targets` of a model of `spec`, on their devices, with each stack in `order(its rows)`.

        Stored adapters are merged if `spec` has none. Adapters that are not stored start anew from `seed`.
        """
        table = weights(model_config)

        def blocks(weight: Weight) -> Iterable[np.ndarray]:
            if weight.is_multi_token:
                trained = (
                    (self.adapters or self.tuned)
                    if self.run_settings and self.run_settings.mtp_weight
                    else None
                )
                return (
                    trained.read(weight)
                    if trained
                    else [multi_token.initial_weight(model_config, weight, seed)]
                )
            if weight.is_adapter and not self.adapters:
                return lora.initial_adapter(weight, seed)
            if weight.path == ROUTER_BIAS and ROUTER_BIAS not in weights(self.model_config):
                return np.zeros(weight.array_shape)
            is_quantized = weight.path + SCALES in targets
            dtype = "float32" if is_quantized else targets[weight.path].dtype.name
            return self.read_for(weight, dtype) if model_config.lora else self.read_merged(weight, dtype)

        arrays = {}
        for path, target in targets.items():
            if path not in table:
                continue  # Scales come with their kernel.
            stored = list(blocks(table[path]))
            if order is not None and table[path].stacked:
                stored = [stored[block] for block in order(len(stored))]
            if path + SCALES not in targets:
                arrays[path] = place(stored, target)
                continue
            for name in (path, path + SCALES):
                arrays[name] = place(
                    [
                        LazyQuantized(block, target.shape[-2], target.dtype.name, name != path)
                        for block in stored
                    ],
                    targets[name],
                )
        return arrays

    def start_digest(self) -> str | None:
        """Names what lies on top of the source, wherever it is stored."""
        top = self.adapters or self.tuned
        if isinstance(top, PeftAdapter):
            return top.digest()
        return key_of(sums) if top and (sums := top.facts().get("checksums")) else None

    def record(self, corpus: Corpus) -> RunRecord:
        """The record of a run that starts from this model."""
        prompting = dataclasses.asdict(self.prompting)
        if corpus.is_chat is not None:
            prompting |= {"chat": corpus.is_chat, "answer_opening": corpus.answer_opening}
            prompting["prompt_template"] = corpus.prompt_template
        return RunRecord(
            source=self.source.name,
            revision=self.source.location.revision,
            source_sha256=self.source.fingerprint,
            source_files=source_files.digests(self.source.small_files),
            is_untied=self.source.is_untied,
            base_step=self.tuned.step if self.tuned else None,
            base_is_ema=bool(self.tuned and self.tuned.use_ema),
            data_sha256=corpus.fingerprint(),
            **prompting,
        )


def open_from_settings(settings: ModelSettings) -> StoredModel:
    """`--model`, with the checkpoint, the average and the quantizing that the settings choose."""
    stored = open_model(settings.model, settings.checkpoint, settings.use_ema)
    return dataclasses.replace(
        stored,
        model_config=_quantized(stored.model_config, settings.quantize or stored.model_config.quantize),
    )


def open_model(name: str, step: Step | None = None, use_ema: bool = False) -> StoredModel:
    """Reads configs, and an adapter's own tensors. No other weight is fetched or loaded."""
    folder = RunFolder(name)
    if folder.exists():
        return open_run(folder, step, use_ema=use_ema)
    if use_ema:
        raise UserError(
            f"--use-ema takes a run's averaged weights, but {name} is not a run's folder. Drop it."
        )
    if step is not None:
        raise UserError(f"--checkpoint picks a step of a run, but {name} is not a run's folder. Drop it.")
    location = Location(name)
    if not location.is_adapter:
        source = open_source(location)
        return StoredModel(source, source.model_config)
    adapter = PeftAdapter(location)
    try:
        source = open_source(Location(adapter.base, adapter.revision))
    except UserError as error:
        raise UserError(
            f"The adapter {name} needs the model that base_model_name_or_path names in its "
            f"adapter_config.json. {error}"
        ) from None
    model_config = dataclasses.replace(source.model_config, lora=adapter.attach(source))
    return StoredModel(
        source, model_config, adapters=adapter, prompting=Prompting(chat_template=adapter.template())
    )


def open_source(location: Location, configs: Location | None = None, is_untied: bool = False) -> Source:
    """With `configs`, only the weights come from `location`."""
    configs = configs or location
    config = read_json(configs.folder / "config.json")
    if "class_name" in config:
        return PresetSource(location, config, configs)
    return HfSource(location, config, configs, is_untied)


def open_run(
    folder: RunFolder, step: Step | None = None, source: Source | None = None, use_ema: bool = False
) -> StoredModel:
    """The weights of `source` stand in for those of the pretrained model that the run names."""
    settings, record = folder.read()
    if use_ema and not settings.ema:
        raise UserError(
            f"The run {folder} kept no average of its weights. Drop --use-ema, or train with --ema."
        )
    checkpoint = dataclasses.replace(folder.checkpoint(step), use_ema=use_ema)
    try:
        name = str(folder.source) if record.source == RunFolder.OWN_SOURCE else record.source
        location = source.location if source else Location(name, record.revision)
        base = find_checkpoint(folder.base, record.base_step) if record.base_step else None
        base = base and dataclasses.replace(base, use_ema=record.base_is_ema)
    except UserError as error:
        raise UserError(
            f"The run {folder} needs the model that it started from. If that has moved, correct "
            f"'record' in the run's config.yaml, or name it in --model to train or export. {error}"
        ) from None
    source = _as_trained_with(location, folder, record)
    is_full = settings.method == "full"
    return StoredModel(
        source,
        dataclasses.replace(tuned_config(source.model_config, settings), mtp_weight=0.0),
        tuned=checkpoint if is_full else base,
        adapters=None if is_full else checkpoint,
        prompting=record.prompting,
        run_settings=settings,
        step=checkpoint.step,
    )


def _as_trained_with(location: Location, folder: RunFolder, record: RunRecord) -> Source:
    """The pretrained model of a run, with the small files that the run has kept, if it has."""
    kept = None
    if record.source_files:
        kept = source_files.open_kept(folder.source_files, record.source_files, location.name)
        if edited := source_files.differing(location.folder, record.source_files):
            say(f"{location.name} has another {' and '.join(edited)} by now. The run keeps to its own copy.")
    source = open_source(location, kept, record.is_untied)
    source.expected_fingerprint = record.source_sha256
    return source


def tuned_config(model_config: ModelConfig, settings: MethodSettings) -> ModelConfig:
    """`spec` with the adapters and the routing of settings whose defaults have been filled in."""
    if model_config.experts:
        routing = dataclasses.replace(
            model_config.experts,
            balance_weight=settings.balance_weight or 0.0,
            z_weight=settings.router_z_weight or 0.0,
            bias_rate=settings.router_bias_rate or 0.0,
        )
        model_config = model_config.with_experts(routing)
    model_config = dataclasses.replace(
        model_config, lora=_lora(settings), mtp_weight=settings.mtp_weight or 0.0
    )
    if not model_config.learned_positions:  # A run with longer rows has trained those positions too.
        trained_at = getattr(settings, "seq_len", None) or 0
        model_config = dataclasses.replace(
            model_config, max_positions=max(model_config.max_positions, trained_at)
        )
    return _quantized(model_config, getattr(settings, "quantize", None))


def _quantized(model_config: ModelConfig, setting: str | None) -> ModelConfig:
    return dataclasses.replace(model_config, quantize=None if setting == "none" else setting)


def _lora(settings: MethodSettings) -> Lora | None:
    if settings.method == "full":
        return None
    if not (settings.lora_rank and settings.lora_alpha and settings.lora_targets):
        raise UserError(
            "The run's config.yaml lacks lora_rank, lora_alpha or lora_targets. Restore that file."
        )
    return Lora(settings.lora_rank, settings.lora_alpha, settings.lora_targets)
