"""Reads what a PEFT adapter changes in the embeddings and the head.

PEFT has three ways: `modules_to_save`, `trainable_token_indices`, and a frozen copy of a resized table.
We have the first two. Of a frozen copy, the rows that are not the base model's become trainable tokens.
"""

import dataclasses
import functools
from dataclasses import dataclass, field

import numpy as np

from tpu_tune.checkpoints.formats import peft_modules
from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor, differing_rows, mean_row
from tpu_tune.checkpoints.formats.peft_modules import PREFIX, TRAINABLE_TOKENS
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.console.display import say
from tpu_tune.errors import UserError
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.hf import HfFamily
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight_table import (
    EMBEDDINGS,
    HEAD,
    TABLES,
    TOKEN_ROWS,
    head_path,
    table_named,
    weights,
)

_WHOLE = ("weight", "token_adapter.base_layer.weight")
_SUPERSEDED = ("original_module.weight", "modules_to_save.weight", "modules_to_save.default.weight")
"""What PEFT also writes of a module to save that was resized."""
_MOST_CHANGED_SHARE = 0.25
"""A frozen copy that differs from the base model in more of its rows is taken whole."""


@dataclass
class _AdapterTable:
    whole: np.ndarray | None = None
    """(vocab, hidden), if the adapter has all of it."""
    rows: dict[int, np.ndarray] = field(default_factory=dict)
    """By their ids, the rows that replace those of `whole` or of the base model."""

    def equals(self, other: "_AdapterTable") -> bool:
        if self.rows.keys() != other.rows.keys() or (self.whole is None) != (other.whole is None):
            return False
        if (
            self.whole is not None
            and other.whole is not None
            and len(differing_rows(self.whole, other.whole))
        ):
            return False
        return all(np.array_equal(row, other.rows[token]) for token, row in self.rows.items())


class PeftTables:
    def __init__(self, config: ConfigReader) -> None:
        """Checks the fields of the adapter's config that are about the tables."""
        self._config = config
        self._keeps_tie = bool(config.get("ensure_weight_tying"))
        self._saved = self._saved_paths()
        self._indices = self._trainable_ids()
        self._tensors: dict[tuple[str, str], MappedTensor] = {}

    def take_tensors(self, tensors: dict[str, MappedTensor], family: HfFamily) -> None:
        """Moves those of the tables out of `tensors`."""
        for path, module in peft_modules.table_modules(family).items():
            for name in (*_WHOLE, *_SUPERSEDED, TRAINABLE_TOKENS):
                if tensor := tensors.pop(f"{PREFIX}{module}.{name}", None):
                    self._tensors[path, name] = tensor

    def read(self, source: Source, config: ModelConfig) -> tuple[ModelConfig, dict[str, np.ndarray]]:
        """`config` with the adapter's tables, and the arrays of those that are trained, by path."""
        if not (self._tensors or self._saved or self._indices):
            return config, {}
        tables = self._stored_tables(config)
        vocab = self._vocab(tables, config)
        base = functools.cache(functools.partial(_base_table, source))
        for path, table in tables.items():
            if path not in self._saved and table.whole is not None:
                _reduce_to_rows(table, base(path), path)
        may_stay_tied = config.tied_head and (self._keeps_tie or not self._saved)
        is_tied = may_stay_tied and tables[EMBEDDINGS].equals(tables[HEAD])
        saved = tuple(name for name, path in TABLES.items() if tables[path].whole is not None)
        if is_tied:
            del tables[HEAD]

        partial = {path: table for path, table in tables.items() if table.whole is None}
        grown = range(config.vocab, vocab) if partial else ()
        ids = sorted({*grown, *(token for table in partial.values() for token in table.rows)})
        arrays = {}
        for path, table in tables.items():
            if table.whole is not None:
                whole = _with_rows(table.whole, table.rows)
                arrays[path] = whole.T if path == HEAD else whole
            elif ids:
                lacking = [token for token in ids if token not in table.rows]
                rows = table.rows | (_base_rows(base(path), lacking) if lacking else {})
                arrays[TOKEN_ROWS[path]] = np.array([rows[token] for token in ids], np.float32)
        changed = {"tied_head": is_tied, "modules_to_save": saved, "trainable_tokens": tuple(ids)}
        return dataclasses.replace(config.with_vocab(vocab), **changed), arrays  # type: ignore[arg-type]

    def _saved_paths(self) -> set[str]:
        names = self._config.get("modules_to_save") or []
        tables = [table_named(str(name)) for name in names] if isinstance(names, list) else [None]
        if None in tables:
            self._config.refuse(
                "modules_to_save",
                "tpu-tune reads saved embeddings and heads only. Merge the adapter with PEFT",
            )
        return {TABLES[str(table)] for table in tables}

    def _trainable_ids(self) -> dict[str, list[int]]:
        stored = self._config.get("trainable_token_indices") or {}
        by_module = stored if isinstance(stored, dict) else {"embed_tokens": stored}
        found = {}
        for module, ids in by_module.items():
            table = table_named(module)
            if not (table and isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)):
                self._config.refuse(
                    "trainable_token_indices", "it must list ids of the embeddings or the head"
                )
            found[TABLES[table]] = ids
        return found

    def _stored_tables(self, config: ModelConfig) -> dict[str, _AdapterTable]:
        """Both tables as PEFT would use them, whether or not they are tied."""
        if config.tied_head and self._keeps_tie and (HEAD, "weight") in self._tensors and self._saved:
            self._saved = {EMBEDDINGS, HEAD}  # PEFT's config lists only the embeddings.
        tables = {}
        for path in (EMBEDDINGS, HEAD):
            whole = next(filter(None, (self._tensors.get((path, name)) for name in _WHOLE)), None)
            if path in self._saved and not whole:
                self._config.refuse("modules_to_save", "the adapter's file lacks that module")
            if whole and whole.shape[1:] != (config.hidden,):
                raise _misfit(whole, f"rows of {config.hidden}")
            tables[path] = _AdapterTable(whole.map() if whole else None, self._stored_rows(path, config))
        has_own_rows = HEAD in self._indices and (HEAD, TRAINABLE_TOKENS) in self._tensors
        if config.tied_head and HEAD not in self._saved and not has_own_rows:
            tables[HEAD].rows = dict(tables[EMBEDDINGS].rows)
        if config.tied_head and not self._saved and tables[HEAD].whole is None:
            tables[HEAD].whole = tables[EMBEDDINGS].whole
        return tables

    def _stored_rows(self, path: str, config: ModelConfig) -> dict[int, np.ndarray]:
        ids, tensor = self._indices.get(path), self._tensors.get((path, TRAINABLE_TOKENS))
        is_tied_copy = path == HEAD and config.tied_head and not (ids and tensor)
        if is_tied_copy or not (ids or tensor):
            return {}
        if not (ids and tensor):
            self._config.refuse("trainable_token_indices", "that is not what the adapter's file holds")
        if tensor.shape != (len(ids), config.hidden):
            raise _misfit(tensor, f"{len(ids)} rows of {config.hidden}")
        return dict(zip(ids, tensor.map().astype(np.float32), strict=True))

    def _vocab(self, tables: dict[str, _AdapterTable], config: ModelConfig) -> int:
        needed = 1 + max((token for table in tables.values() for token in table.rows), default=0)
        sizes = {len(table.whole) for table in tables.values() if table.whole is not None}
        vocab = min(sizes, default=max(needed, config.vocab))
        most = config.vocab + sum(len(table.rows) for table in tables.values()) + 2**16
        if len(sizes) > 1 or needed > vocab or (not sizes and vocab > most):
            self._config.refuse(
                "trainable_token_indices", "the adapter's tables and ids do not fit each other"
            )
        return vocab


def _misfit(tensor: MappedTensor, wanted: str) -> UserError:
    return UserError(
        f"{tensor.file}: a tensor of the embeddings or the head has shape {tensor.shape}, not {wanted}. "
        "Check base_model_name_or_path and trainable_token_indices in adapter_config.json."
    )


def _base_table(source: Source, path: str) -> np.ndarray:
    """(vocab, hidden)."""
    config = source.model_config
    path = head_path(config) if path == HEAD else path
    (table,) = source.read(weights(config)[path])
    return table.T if path == HEAD else table


def _base_rows(base: np.ndarray, ids: list[int]) -> dict[int, np.ndarray]:
    """A row beyond the table is its mean, around which transformers draws those that it adds."""
    mean = mean_row(base) if max(ids) >= len(base) else base[0]
    return {token: base[token] if token < len(base) else mean for token in ids}


def _reduce_to_rows(table: _AdapterTable, base: np.ndarray, path: str) -> None:
    """Keeps of a frozen copy only the rows that `base` lacks or has otherwise, unless those are many."""
    assert table.whole is not None
    changed = differing_rows(table.whole, base).tolist()
    if len(changed) > _MOST_CHANGED_SHARE * len(base):
        name = "head" if path == HEAD else "embeddings"
        say(f"The adapter has its own copy of the {name}, which counts as one of its modules to save.")
        return
    own = {token: np.asarray(table.whole[token]) for token in (*changed, *range(len(base), len(table.whole)))}
    table.whole, table.rows = None, own | table.rows


def _with_rows(whole: np.ndarray, rows: dict[int, np.ndarray]) -> np.ndarray:
    if rows:
        whole = whole.astype(np.float32)
        whole[list(rows)] = list(rows.values())
    return whole
