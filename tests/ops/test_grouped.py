import jax
import numpy as np
import pytest

from tests.support.targets import CPU, SIMULATED_V5E
from tpu_tune.ops.grouped import Grouping, Groups, grouped_matmul


@pytest.mark.parametrize("megablox", [False, True])
def test_each_group_meets_its_own_matrix_and_spare_rows_are_never_read(megablox):
    random, sizes = np.random.default_rng(0), np.array([130, 0, 3, 41], np.int32)
    x, matrices, d_y = (
        random.normal(size=shape).astype("f") for shape in ((200, 24), (4, 24, 16), (200, 16))
    )
    x[174:] = d_y[174:] = np.nan
    grouping = Grouping(SIMULATED_V5E if megablox else CPU, usual_rows=200)
    stack = jax.device_put(random.normal(size=(3, 4, 24, 16)).astype("f"))

    @jax.jit
    def run(x, matrices):
        ys, backward = jax.vjp(
            lambda x, m: grouped_matmul(x, [m, stack], Groups(sizes, 1), grouping), x, matrices
        )
        return *ys, *backward([d_y, d_y])

    y, from_stack, d_x, d_matrices = map(np.asarray, run(x, matrices))
    for group, rows in enumerate(np.split(np.arange(174), np.cumsum(sizes)[:-1])):
        np.testing.assert_allclose(y[rows], x[rows] @ matrices[group], atol=1e-4)
        np.testing.assert_allclose(from_stack[rows], x[rows] @ stack[1, group], atol=1e-4)
        np.testing.assert_allclose(d_x[rows], d_y[rows] @ (matrices[group] + stack[1, group]).T, atol=1e-4)
        np.testing.assert_allclose(d_matrices[group], x[rows].T @ d_y[rows], atol=1e-4)
