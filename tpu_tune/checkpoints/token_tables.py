"""Reads the embeddings and the head on the host: resized, untied, and with their trained and new rows."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpu_tune.checkpoints.formats.mapped_tensors import mean_row
from tpu_tune.checkpoints.live_weights import LiveWeights
from tpu_tune.checkpoints.runs.checkpoints import Checkpoint
from tpu_tune.checkpoints.sources.peft_source import PeftAdapter
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import EMBEDDINGS, HEAD, TOKEN_ROWS, head_path, saved_tables, weights


class NewTokens(NamedTuple):
    stored_config: ModelConfig
    """The model without them, as its weights are stored."""
    pieces: Mapping[int, Sequence[int]]
    """By a token's id, the ids whose mean row it starts from. Without any, that is the mean of all."""


@dataclass(frozen=True)
class TokenTables:
    """Each method takes a weight of the wanted model, whose tables may have another size or be untied."""

    source: Source
    tuned: Checkpoint | LiveWeights | None
    adapters: Checkpoint | PeftAdapter | LiveWeights | None
    new_tokens: NewTokens

    def table(self, weight: Weight) -> np.ndarray:
        """Without its trained and new rows. One that is stored in this shape stays mapped and unread."""
        return _oriented(_resized(self._stored_table(weight.path), weight.sizes["vocab"]), weight.path)

    def is_changed(self, weight: Weight) -> bool:
        """Whether an adapter or a new token changes this table."""
        path = self._stored_path(weight.path)
        return bool(self.new_tokens.pieces) or self._is_saved(path) or self._has_trained_rows(path)

    def merged(self, weight: Weight) -> np.ndarray:
        """The table in float32, with its trained and new rows."""
        stored = self._stored_table(weight.path)
        table = np.array(_resized(stored, weight.sizes["vocab"]), np.float32)
        for token, row in self._changed_rows(weight.path, stored).items():
            table[token] = row
        return np.ascontiguousarray(_oriented(table, weight.path))

    def rows(self, weight: Weight, ids: Sequence[int]) -> np.ndarray:
        """(len(ids), hidden) in float32, for a weight of `TOKEN_ROWS`."""
        path = next(table for table, rows in TOKEN_ROWS.items() if rows == weight.path)
        rows = self._trained_rows(path)
        if self.new_tokens.pieces or not all(token in rows for token in ids):
            stored = self._stored_table(path)
            rows = self._changed_rows(path, stored)
            rows |= {token: stored[token] for token in ids if token not in rows}
        return np.array([rows[token] for token in ids], np.float32)

    @property
    def _config(self) -> ModelConfig:
        return self.new_tokens.stored_config

    def _stored_path(self, path: str) -> str:
        return head_path(self._config) if path == HEAD else path

    def _is_saved(self, path: str) -> bool:
        return bool(self.adapters) and path in saved_tables(self._config)

    def _has_trained_rows(self, path: str) -> bool:
        return bool(self.adapters) and TOKEN_ROWS[path] in weights(self._config)

    def _stored_table(self, path: str) -> np.ndarray:
        """(rows, hidden), from the topmost of the adapter, the checkpoint and the source that has it."""
        path = self._stored_path(path)
        if self.adapters and self._is_saved(path):
            (table,) = self.adapters.read(weights(self._config)[path])
            return _oriented(table, path)
        pretrained = self.source.model_config
        if path == HEAD and pretrained.tied_head and not (self.tuned and self.tuned.holds(HEAD)):
            path = EMBEDDINGS  # It has been untied since.
        if self.tuned:
            (table,) = self.tuned.read(weights(self._config)[path])
        else:
            (table,) = self.source.read(weights(pretrained)[path])
        return _oriented(table, path)

    def _trained_rows(self, path: str) -> dict[int, np.ndarray]:
        path = self._stored_path(path)
        if not (self.adapters and self._has_trained_rows(path)):
            return {}
        (rows,) = self.adapters.read(weights(self._config)[TOKEN_ROWS[path]])
        return dict(zip(self._config.trainable_tokens, rows, strict=True))

    def _changed_rows(self, path: str, stored: np.ndarray) -> dict[int, np.ndarray]:
        trained, new = self._trained_rows(path), self.new_tokens.pieces
        overall_mean = functools.cache(lambda: mean_row(stored[: self._config.vocab]))
        starts = {}
        for token, pieces in new.items():
            rows = [trained[piece] if piece in trained else stored[piece] for piece in pieces]
            starts[token] = mean_row(np.array(rows, np.float32)) if rows else overall_mean()
        return trained | starts


def _oriented(table: np.ndarray, path: str) -> np.ndarray:
    """Between (rows, hidden) and the weight's own shape, in either direction."""
    return table.T if path == HEAD else table


def _resized(table: np.ndarray, rows: int) -> np.ndarray:
    """Cut, or filled up with zeros."""
    if rows <= len(table):
        return table[:rows]
    return np.concatenate([table, np.zeros((rows - len(table), table.shape[1]), table.dtype)])
