import collections

import numpy as np
import pytest

from tests.support import models
from tpu_tune.data.batches import Batches, pack
from tpu_tune.data.examples import Example


def examples_of(rows):
    return [Example(np.array(row["input_ids"]), np.array(row["labels"]), 0) for row in rows]


def test_a_packed_row_by_hand():
    rows = [{"input_ids": [8, 9], "labels": [8, 9]}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]
    batch = Batches(examples_of(rows), seq_len=6, batch_size=2, packing=True, seed=0)[0]
    assert batch.tokens.tolist() == [[5, 6, 7, 8, 9, 0], [0] * 6]
    assert batch.targets.tolist() == [[-100, 7, -100, 9, -100, -100], [-100] * 6]
    assert batch.positions[0].tolist() == [0, 1, 2, 0, 1, 0]
    assert batch.segments.tolist() == [[1, 1, 1, 2, 2, 0], [0] * 6]


def test_packing_finds_the_exact_fit():
    lengths = [3, 7, 5, 4, 6, 5]
    assert [[lengths[i] for i in row] for row in pack(lengths, 10, range(6))] == [[7, 3], [6, 4], [5, 5]]


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_each_example_stays_one_segment_and_comes_once_an_epoch(packing, seed):
    rows = models.random_examples(50, seed)
    batches = Batches(examples_of(rows), 32, 3, packing, seed)
    epochs = []
    for epoch in range(2):
        seen = []
        for index in range(batches.per_epoch):
            batch = batches[epoch * batches.per_epoch + index]
            for tokens, segments in zip(batch.tokens, batch.segments, strict=True):
                seen += [tuple(tokens[segments == s]) for s in range(1, segments.max() + 1)]
        assert collections.Counter(seen) == collections.Counter(tuple(row["input_ids"]) for row in rows)
        epochs.append(seen)
    assert epochs[0] != epochs[1]
