"""Reads a command's data for its model."""

from collections.abc import Sequence

from tpu_tune.data.corpus import Corpus, check_settings, look_at
from tpu_tune.settings import BatchSettings
from tpu_tune.train.stored import StoredModel


def read_corpus(
    names: Sequence[str], settings: BatchSettings, stored: StoredModel, weights: Sequence[float] | None = None
) -> Corpus:
    """`stored` has the chat settings already. If it is a run, its columns are the usual ones."""
    shaped = look_at(names, settings, stored.run_settings)
    check_settings(shaped, settings)
    return Corpus.tokenized(shaped, settings, stored.spec.vocab, stored.tokenizer, weights)
