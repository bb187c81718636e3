import jax
import numpy as np

from tpu_tune.moe.device_groups import DeviceGroup
from tpu_tune.moe.ragged import Transfer, send, transfers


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


def through_the_emulation(buffers, ways, rows):
    def on_device(x, way):
        return send(x, way, None, rows, len(x), DeviceGroup(len(buffers)), "emulated")

    return jax.jit(jax.vmap(on_device, axis_name="expert"))(buffers, Transfer(*np.swapaxes(ways, 0, 1)))


def test_the_emulation_gives_the_example_of_the_operations_docstring():
    ways = [Transfer([0, 1], [1, 2], [0, 0], [1, 1]), Transfer([0, 1], [1, 1], [1, 2], [2, 1])]
    buffers = np.array([[1.0, 2, 2], [3, 4, 0]])
    expected = [[1, 3, np.nan, np.nan], [2, 2, 4, np.nan]]
    np.testing.assert_array_equal(through_the_emulation(buffers, ways, 4), expected)
    ways[1] = ways[1]._replace(recv_sizes=[1, 1])  # It is sent two rows, and expects one.
    np.testing.assert_array_equal(through_the_emulation(buffers, ways, 4)[1], [np.nan, np.nan, 4, np.nan])


def test_the_emulation_takes_several_slices_for_each_device():
    sizes = np.random.default_rng(0).integers(0, 4, (3, 6))
    ways = [transfers(sizes, me)[0] for me in range(3)]
    buffers = np.arange(3 * 18.0).reshape(3, 18)
    expected = np.array(as_documented(buffers, ways, [18] * 3), float)
    np.testing.assert_array_equal(through_the_emulation(buffers, ways, 18), expected)
