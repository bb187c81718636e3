"""What `--model` names: a pretrained source, with a run's checkpoint on top if it is a run."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from tpu_tune.data.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.model import lora
from tpu_tune.model.spec import ROUTER_BIAS, Lora, Spec, Weight, weights
from tpu_tune.model.variables import trained_paths
from tpu_tune.settings import MethodSettings, TrainSettings
from tpu_tune.train.checkpoints import Checkpoint, find_checkpoint
from tpu_tune.train.run_folder import Record, RunFolder
from tpu_tune.weights.placing import place
from tpu_tune.weights.source import Source


@dataclass(frozen=True)
class StoredModel:
    source: Source
    spec: Spec
    tuned: Checkpoint | None = None
    """Holds every weight, in place of the source's."""
    adapters: Checkpoint | None = None
    chat: bool | None = None
    run_settings: TrainSettings | None = None

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return self.source.tokenizer(self.chat)

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def read(self, weight: Weight) -> Iterable[np.ndarray]:
        """The stored weight on the host, block by block."""
        checkpoint = (
            self.adapters if weight.path in trained_paths(self.spec) and self.adapters else self.tuned
        )
        if checkpoint is None:
            return self.source.read(weight)
        array = checkpoint.read_weight(weight.path)
        return array if weight.stacked else [array]

    def read_merged(self, weight: Weight) -> Iterator[np.ndarray]:
        """As `read`, with a kernel's adapters added to it."""
        table = weights(self.spec)
        if not (self.spec.lora and weight.name == "kernel" and f"{weight.layer}/lora_a" in table):
            yield from self.read(weight)
            return
        a, b = (self.read(table[f"{weight.layer}/{name}"]) for name in ("lora_a", "lora_b"))
        for parts in zip(self.read(weight), a, b, strict=True):
            yield lora.merged(weight, *parts, scale=self.spec.lora.scale)

    def load(
        self, spec: Spec, targets: Mapping[str, jax.ShapeDtypeStruct], seed: int = 0
    ) -> dict[str, jax.Array]:
        """The `targets` of a model of `spec`, on their devices.

        Stored adapters are merged if `spec` has none. Adapters that are not stored start anew from `seed`.
        """
        table = weights(spec)

        def blocks(weight: Weight) -> Iterable[np.ndarray]:
            if weight.is_adapter and not self.adapters:
                return lora.initial_adapter(weight, spec.layers, seed)
            if weight.path == ROUTER_BIAS and ROUTER_BIAS not in weights(self.spec):
                return np.zeros((spec.layers, *weight.shape))
            return self.read(weight) if spec.lora else self.read_merged(weight)

        return {path: place(list(blocks(table[path])), target) for path, target in targets.items()}

    def record(self, data_sha256: str, chat: bool | None) -> Record:
        """The record of a new run that starts from this model."""
        return Record(
            source=self.source.name,
            revision=self.source.revision,
            base_step=self.tuned.step if self.tuned else None,
            data_sha256=data_sha256,
            chat=self.chat if chat is None else chat,
        )


def open_model(name: str, step: int | None = None) -> StoredModel:
    """Reads configs only. No weight is fetched or loaded."""
    folder = RunFolder(name)
    if folder.exists():
        return open_run(folder, step)
    if step is not None:
        raise UserError(f"--checkpoint picks a step of a run, but {name} is not a run's folder. Drop it.")
    source = Source(name)
    return StoredModel(source, source.spec)


def open_run(folder: RunFolder, step: int | None = None) -> StoredModel:
    settings, record = folder.read()
    checkpoint = find_checkpoint(folder.path, step)
    try:
        source = Source(record.source, record.revision)
        model = StoredModel(
            source,
            tuned_spec(source.spec, settings),
            tuned=checkpoint,
            chat=record.chat,
            run_settings=settings,
        )
        if settings.method == "full":
            return model
        base = find_checkpoint(folder.base, record.base_step) if record.base_step else None
    except UserError as error:
        raise UserError(
            f"The run {folder.path} needs the model that it started from. If that has moved, correct "
            f"'record' in the run's config.yaml. {error}"
        ) from None
    return dataclasses.replace(model, tuned=base, adapters=checkpoint)


def tuned_spec(spec: Spec, settings: MethodSettings) -> Spec:
    """`spec` with the adapters and the routing of settings whose defaults have been filled in."""
    experts = spec.experts and dataclasses.replace(
        spec.experts,
        balance_weight=settings.balance_weight or 0.0,
        z_weight=settings.router_z_weight or 0.0,
        bias_rate=settings.router_bias_rate or 0.0,
    )
    return dataclasses.replace(spec, lora=_lora(settings), experts=experts)


def _lora(settings: MethodSettings) -> Lora | None:
    if settings.method == "full":
        return None
    if not (settings.lora_rank and settings.lora_alpha and settings.lora_targets):
        raise UserError(
            "The run's config.yaml lacks lora_rank, lora_alpha or lora_targets. Restore that file."
        )
    return Lora(settings.lora_rank, settings.lora_alpha, settings.lora_targets)
