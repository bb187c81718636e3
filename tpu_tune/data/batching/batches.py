"""The batch of any step, from one source or a mix. It depends only on the seed and the step."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpu_tune.data.batching.examples import Examples
from tpu_tune.data.batching.packing import pack, unpacked_rows
from tpu_tune.data.formats.dataset_format import NO_LOSS
from tpu_tune.errors import UserError

_MAX_ROWS_PER_EPOCH = 2**26


class Batch(NamedTuple):
    """Four int32 arrays of shape (rows, seq_len), on the host or on devices."""

    tokens: Any
    targets: Any
    """The label of the next token, or NO_LOSS."""
    positions: Any
    """Position ids, which restart from 0 in each example."""
    segments: Any
    """Segment ids, which number a row's examples from 1. Padding is 0."""


class Batches:
    """Every example once an epoch, in an order that depends only on the seed and the epoch.

    With `weights`, each source has that share of the tokens. An epoch then lasts until the last source has
    been through once, and the others go round again.

    A row is filled up to `pack_len` tokens. A longer example has one to itself.
    """

    def __init__(
        self,
        sources: Sequence[Examples],
        seq_len: int,
        batch_size: int,
        packing: bool,
        seed: int,
        weights: Sequence[float] | None = None,
        pack_len: int | None = None,
    ) -> None:
        self.sources, self.shape = sources, (batch_size, seq_len)
        orders = [np.random.default_rng(seed).permutation(len(source)) for source in sources]
        capacity = min(pack_len or seq_len, seq_len)
        self._rows = [
            pack(source.lengths.clip(max=capacity), capacity, order) if packing else unpacked_rows(order)
            for source, order in zip(sources, orders, strict=True)
        ]

        # How many rows of each source an epoch has, and so how many `rounds` it makes over each.
        tokens = np.array([source.lengths.sum() for source in sources])
        rows = np.array([packed.total for packed in self._rows])
        rounds = np.array(weights) / tokens if weights else np.ones(len(sources))
        self._counts = np.round(rows * rounds / rounds.min()).astype(int)
        self.rows, self.rounds = int(self._counts.sum()), self._counts / rows
        if weights and self.rows > _MAX_ROWS_PER_EPOCH:
            raise UserError(
                f"These --data-weights repeat a source {self.rounds.max():,.0f} times an epoch. Bring them "
                "closer to the sources' sizes."
            )
        self.tokens = round(float(tokens @ self.rounds))
        self.shares = tokens * self.rounds / self.tokens
        self.fill = self.tokens / (self.rows * seq_len)
        self.per_epoch = math.ceil(self.rows / batch_size)

        # A slot is one row of the epoch, counted source by source. Each source's slots are spread evenly
        # over the epoch, so that any run of steps has the right shares.
        self._slots = np.argsort(
            np.concatenate([(np.arange(n) + 0.5) / n for n in self._counts]), kind="stable"
        )
        self._shuffled = functools.lru_cache(2 * len(sources))(
            lambda source, repeat: np.random.default_rng([seed, repeat + 1, source]).permutation(rows[source])
        )

    def batch(self, index: int, only: Iterable[int] | None = None, order: Sequence[int] = ()) -> Batch:
        """Batch number `index`, from 0. An epoch's last batch is filled up with rows of padding.

        Place i of the batch gets row `order[i]`. If `only` lists a host's places, the others stay padding.
        """
        batch = Batch(*(np.full(self.shape, fill, np.int32) for fill in (0, NO_LOSS, 0, 0)))
        wanted = range(self.shape[0]) if only is None else set(only)
        places = np.argsort(order).tolist() if order else range(self.shape[0])
        for row, (source, examples) in zip(places, self._contents(index), strict=False):
            if row not in wanted:
                continue
            start = 0
            for segment, number in enumerate(examples, start=1):
                ids, labels = source[number]
                end = start + len(ids)
                batch.tokens[row, start:end] = ids
                batch.targets[row, start : end - 1] = labels[1:]
                batch.positions[row, start:end] = np.arange(len(ids))
                batch.segments[row, start:end] = segment
                start = end
        return batch

    def counts(self, index: int) -> tuple[int, int]:
        """The number of a batch's tokens, and of those that count in the loss, without reading any."""
        sums = [(s.lengths[chosen].sum(), s.targets[chosen].sum()) for s, chosen in self._contents(index)]
        return sum(int(tokens) for tokens, _ in sums), sum(int(targets) for _, targets in sums)

    def lengths(self, index: int) -> list[np.ndarray]:
        """For each row of a batch, the lengths of its examples, without reading any."""
        rows = [source.lengths[chosen] for source, chosen in self._contents(index)]
        return rows + [np.zeros(0, int)] * (self.shape[0] - len(rows))

    def _contents(self, index: int) -> Iterator[tuple[Examples, np.ndarray]]:
        """For each row of a batch, its source and the numbers of its examples there."""
        epoch, within = divmod(index, self.per_epoch)
        ends = np.cumsum(self._counts)
        for slot in self._slots[within * self.shape[0] : (within + 1) * self.shape[0]]:
            source = int(np.searchsorted(ends, slot, side="right"))
            rows, count = self._rows[source], int(self._counts[source])
            within_source = int(slot - ends[source]) + count
            repeat, place = divmod(epoch * count + within_source, rows.total)
            yield self.sources[source], rows.row(self._shuffled(source, repeat)[place])
