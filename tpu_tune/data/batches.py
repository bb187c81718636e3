"""Packs examples into rows, and addresses batches by seed and step."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpu_tune.data.examples import Example
from tpu_tune.data.shapes import NO_LOSS


class Batch(NamedTuple):
    """Four int32 arrays of shape (rows, seq_len), on the host or on devices."""

    tokens: Any
    targets: Any
    """The label of the next token, or NO_LOSS."""
    positions: Any
    """Counts from 0 in each example."""
    segments: Any
    """Numbers a row's examples from 1. Padding is 0."""


def pack(lengths: Sequence[int], seq_len: int, order: Sequence[int]) -> list[list[int]]:
    """The examples of each row: longest first, each into the fullest row with room. `order` breaks ties."""
    rows: list[list[int]] = []
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # The sorted keys of rows_by_room.
    for example in sorted(order, key=lambda index: -lengths[index]):
        at = bisect.bisect_left(rooms, lengths[example])
        if at == len(rooms):
            row, room = len(rows), seq_len
            rows.append([])
        else:
            room = rooms[at]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[at]
        rows[row].append(example)
        room -= lengths[example]
        if room not in rows_by_room:
            bisect.insort(rooms, room)
        rows_by_room.setdefault(room, []).append(row)
    return rows


class Batches:
    """Every example once an epoch, in an order that depends only on the seed and the epoch."""

    def __init__(
        self, examples: Sequence[Example], seq_len: int, batch_size: int, packing: bool, seed: int
    ) -> None:
        self._examples, self.shape, self._seed = examples, (batch_size, seq_len), seed
        order = np.random.default_rng(seed).permutation(len(examples)).tolist()
        lengths = [len(example.ids) for example in examples]
        self.rows = pack(lengths, seq_len, order) if packing else [[index] for index in order]
        self.tokens = sum(lengths)
        self.fill = self.tokens / (len(self.rows) * seq_len)
        self.per_epoch = math.ceil(len(self.rows) / batch_size)
        self._shuffled: tuple[int, Any] = (-1, None)

    def __getitem__(self, index: int) -> Batch:
        """Batch number `index`, from 0. An epoch's last batch is filled up with rows of padding."""
        epoch, within = divmod(index, self.per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, np.random.default_rng([self._seed, epoch + 1]).permutation(len(self.rows))
        batch = Batch(*(np.full(self.shape, fill, np.int32) for fill in (0, NO_LOSS, 0, 0)))
        size = self.shape[0]
        for row, chosen in enumerate(self._shuffled[1][within * size : (within + 1) * size]):
            start = 0
            for segment, number in enumerate(self.rows[chosen], start=1):
                ids, labels, _ = self._examples[number]
                end = start + len(ids)
                batch.tokens[row, start:end] = ids
                batch.targets[row, start : end - 1] = labels[1:]
                batch.positions[row, start:end] = np.arange(len(ids))
                batch.segments[row, start:end] = segment
                start = end
        return batch
