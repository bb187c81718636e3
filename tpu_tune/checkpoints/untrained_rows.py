"""Tells the tokens that a model never learnt, from their rows of the embeddings and the head.

A token that pre-training never saw gets no gradient as an input, so weight decay shrinks its embedding to
nothing. As an output, it gets the same gradient as every other such token, so their rows of the head become
alike. See "Fishing for Magikarp" (arXiv:2405.05417).
"""

import numpy as np

from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.data.tokenization.markers import Markers
from tpu_tune.model.weight_table import EMBEDDINGS, head_path, weights

_VANISHED = 0.05
"""Of a usual embedding's norm."""
_ALIKE = 0.03
"""The distance between two rows, over their norm."""
_SAMPLED_ROWS = 1024


def untrained_markers(stored: StoredModel, markers: Markers) -> list[int]:
    """The ids of those that look untrained. It fetches the weights, and reads a few thousand rows."""
    config = stored.token_tables.new_tokens.stored_config
    table = weights(config)
    ids = [token for token in markers.ids.values() if token < config.vocab]
    spare = range(markers.tokenizer_size, config.vocab)[:_SAMPLED_ROWS]
    seldom_used = [*(token for token in markers.added_ids if token < config.vocab), *spare]

    embeddings = stored.token_tables.table(table[EMBEDDINGS])[: config.vocab]
    sample = np.asarray(embeddings[:: max(1, config.vocab // _SAMPLED_ROWS)], np.float32)
    usual_norm = np.median(np.linalg.norm(sample, axis=1))
    found = {token for token in ids if _norm(embeddings[token]) < _VANISHED * usual_norm}
    found |= _with_a_double(embeddings, ids, seldom_used)
    if not config.tied_head:  # Only the end of a turn is ever predicted, however well a model was tuned.
        head = stored.token_tables.table(table[head_path(config)]).T
        if _with_a_double(head, [token for token in markers.turn_ends if token in ids], seldom_used):
            return ids
    return sorted(found)


def _with_a_double(table: np.ndarray, ids: list[int], others: list[int]) -> set[int]:
    """Those of `ids` whose row in `table` (vocab, hidden) is all but that of another of `others`."""
    rows, found = np.asarray(table[others], np.float32), set()
    for token in ids:
        row = np.asarray(table[token], np.float32)
        distances = np.linalg.norm(rows - row, axis=1)[np.array(others) != token]
        if (distances <= _ALIKE * _norm(row)).any():
            found.add(token)
    return found


def _norm(row: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(row, np.float32)))
