"""Chooses a run's row length, batch size and epochs from its data."""

import math
from collections.abc import Sequence
from typing import Any

from tpu_tune.data.corpus import Corpus
from tpu_tune.errors import UserError

USUAL_SEQ_LEN = 1024
SHORTEST_SEQ_LEN = 128
USUAL_ROWS = 8

MANY_STEPS = 100
"""Steps get smaller until a run has this many. That costs little, since the rows stay full."""
ENOUGH_STEPS = 30
"""Fewer learn too little. They are worth emptier rows, and then more epochs."""


def row_lengths(corpora: Sequence[Corpus], positions: int) -> list[int]:
    """Longest first. The first holds every chat, and the others hold every text whole as well."""
    longest_chat = max(corpus.longest_indivisible for corpus in corpora)
    longest = max(corpus.longest for corpus in corpora)
    power_of_two = 1 << (longest_chat - 1).bit_length()
    lengths = [min(max(USUAL_SEQ_LEN, power_of_two), positions)]
    while lengths[-1] // 2 >= max(longest, SHORTEST_SEQ_LEN):
        lengths.append(lengths[-1] // 2)
    return lengths


def require_room(corpora: Sequence[Corpus], seq_len: int, limit: str, other_fix: str) -> None:
    """Refuses data that would lose examples in rows of `seq_len`. `limit` says why rows are no longer."""
    lost = [examples for corpus in corpora for examples in corpus.too_long(seq_len)]
    if lost:
        longest = max(corpus.longest_indivisible for corpus in corpora)
        raise UserError(
            f"{' and '.join(lost)} would be left out: the longest has {longest:,} tokens, and {limit}. "
            f"{other_fix}, or give --seq-len {seq_len} to go on without them."
        )


def step_sizes(
    corpus: Corpus, lengths: Sequence[int], batch_sizes: Sequence[int], packing: bool, epochs: float
) -> tuple[int, int]:
    """The largest of the `lengths` and `batch_sizes` that give many steps. Rows get shorter, then fewer."""
    sizes = [(length, batch_sizes[0]) for length in lengths]
    sizes += [(lengths[-1], rows) for rows in batch_sizes[1:]]
    for seq_len, batch_size in sizes:
        if corpus.steps_per_epoch(seq_len, batch_size, packing) * epochs >= MANY_STEPS:
            return seq_len, batch_size
    return sizes[-1]


def enough_steps(
    corpus: Corpus,
    seq_len: int,
    batch_size: int,
    packing: bool,
    pack_len: int | None,
    epochs: float | None,
) -> dict[str, Any]:
    """The `pack_len` and `epochs`, of those that are open, that small data needs for enough steps."""
    chosen: dict[str, Any] = {}
    per_epoch = corpus.steps_per_epoch(seq_len, batch_size, packing, pack_len)
    filled = seq_len
    while packing and not pack_len and per_epoch * (epochs or 1) < ENOUGH_STEPS and filled > 1:
        filled = filled * 3 // 4
        steps = corpus.steps_per_epoch(seq_len, batch_size, packing, filled)
        if steps > per_epoch:
            per_epoch, chosen["pack_len"] = steps, filled
    if not epochs and per_epoch < ENOUGH_STEPS:
        chosen["epochs"] = math.ceil(ENOUGH_STEPS / per_epoch)
    return chosen
