import numpy as np

from tpu_tune.moe.ragged import transfers


def as_documented(buffers, ways, rows):
    """`lax.ragged_all_to_all` by its docstring, with its condition on the sizes."""
    devices = len(buffers)
    outputs = [[None] * count for count in rows]
    each = len(ways[0].send_sizes) // devices
    for sender, way in enumerate(ways):
        for index, (start, size, target) in enumerate(np.transpose(way[:3])):
            receiver, within = divmod(index, each)
            assert ways[receiver].recv_sizes[sender * each + within] == size
            outputs[receiver][target : target + size] = buffers[sender][start : start + size]
    return outputs


def test_rows_arrive_sorted_by_expert_and_find_their_way_back():
    sizes = np.random.default_rng(0).integers(0, 4, (3, 6))
    rows = [[(e, sender, n) for e in range(6) for n in range(sizes[sender, e])] for sender in range(3)]
    out, back = zip(*(transfers(sizes, me) for me in range(3)), strict=True)
    expected = [sorted(row for sent in rows for row in sent if row[0] // 2 == me) for me in range(3)]
    assert as_documented(rows, out, map(len, expected)) == expected
    assert as_documented(expected, back, map(len, rows)) == rows
