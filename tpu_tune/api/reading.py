"""Reads a command's data for its model."""

import dataclasses
from collections.abc import Sequence

from tpu_tune.data.batches import Batches
from tpu_tune.data.corpus import Corpus, check_settings, columns_used, look_at
from tpu_tune.display import say, warn
from tpu_tune.settings import BatchSettings, TrainSettings
from tpu_tune.train import defaults
from tpu_tune.train.stored import StoredModel

_FEW_STEPS = 20


def read_corpus(
    names: Sequence[str], settings: BatchSettings, stored: StoredModel, weights: Sequence[float] | None = None
) -> Corpus:
    """`stored` has the chat settings already. If it is a run, its columns are the usual ones."""
    shaped = look_at(names, settings, stored.run_settings)
    check_settings(shaped, settings)
    return Corpus.tokenized(shaped, settings, stored.spec.vocab, stored.tokenizer, weights)


def training_data(
    settings: TrainSettings, stored: StoredModel
) -> tuple[TrainSettings, Corpus, Corpus | None]:
    """`settings` with the columns that were used, the data to train on, and the data held out."""
    assert settings.seq_len
    shaped = look_at(settings.data, settings, stored.run_settings, without=settings.eval_data)
    check_settings(shaped, settings)
    s = dataclasses.replace(settings, **columns_used(shaped))
    held_shaped = look_at(s.eval_data, s) if s.eval_data else []  # Its mistakes show before the long work.
    corpus = Corpus.tokenized(shaped, s, stored.spec.vocab, stored.tokenizer, s.data_weights)
    held_out = Corpus.tokenized(held_shaped, s, stored.spec.vocab, stored.tokenizer) if held_shaped else None
    if s.eval_split:
        corpus, held_out = corpus.split(s.eval_split, s.seed)
    return s, corpus.fitted(settings.seq_len), held_out and held_out.fitted(settings.seq_len)


def announced_steps(settings: TrainSettings, batches: Batches) -> int:
    """The run's length, which is announced with the data."""
    steps = settings.steps or defaults.steps(settings.epochs, batches.per_epoch)
    (rows, seq_len), examples, epochs = (
        batches.shape,
        sum(map(len, batches.sources)),
        steps / batches.per_epoch,
    )
    say(
        f"Data: {examples:,} examples, {batches.tokens:,} tokens, in {batches.rows:,} rows of {seq_len} that "
        f"are {batches.fill:.0%} full. {steps:,} steps of {rows} rows make {epochs:.2f} epochs."
    )
    if len(batches.sources) > 1:
        for source, share, rounds in zip(batches.sources, batches.shares, batches.rounds, strict=True):
            say(
                f"  {source.name}: {share:.0%} of the tokens, and the run reads it {rounds * epochs:.2f} "
                "times."
            )
    if not settings.steps and steps < _FEW_STEPS and batches.rows < examples:
        warn(
            f"packing leaves only {steps} step(s), which may be too few to learn from. Raise --epochs, "
            "lower --seq-len or --batch-size, or pass --no-packing."
        )
    return steps
