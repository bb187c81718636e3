import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from tests.support.targets import CPU
from tpu_tune.ops.grouped import Grouping, Groups, grouped_matmul
from tpu_tune.ops.matmul import MatmulQuantization, matmul
from tpu_tune.sharding.mesh import make_mesh

WHOLE = 65536
WAYS = [
    MatmulQuantization(name, tile, native)
    for name in ("fp8", "int8")
    for tile, native in ((128, False), (WHOLE, True))
]
LIMITS = {"fp8": 0.045, "int8": 0.015}  # Three bits of mantissa, and 127 steps to about four deviations.


def arrays(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@functools.partial(jax.jit, static_argnums=(0, 1))
def three_products(equation, rounding, x, kernel, d_y):
    y, backward = jax.vjp(lambda *a: matmul(equation, *a, rounding), x, kernel)
    return y, *backward(d_y)


def error(ours, exact):
    return np.linalg.norm(np.asarray(ours) - exact) / np.linalg.norm(exact)


def by_hand(x, rows, columns, name):
    """Rounds a matrix a tile at a time."""
    x = x.copy()
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], columns):
            tile = x[i : i + rows, j : j + columns]
            scale = np.abs(tile).max() / (448 if name == "fp8" else 127)
            tile[:] = (
                (tile / scale).astype(ml_dtypes.float8_e4m3fn) if name == "fp8" else np.rint(tile / scale)
            ) * scale
    return x


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_each_product_has_the_recipes_tiles(way):
    x, kernel, d_y = arrays((200, 300), (300, 140), (200, 140))
    tile, block, rounded = (
        way.tile,
        128 if way.format == "fp8" else 1,
        functools.partial(by_hand, name=way.format),
    )
    expected = (
        rounded(x, 1, tile) @ rounded(kernel, tile, block),
        rounded(d_y, 1, tile) @ rounded(kernel, block, tile).T,
        rounded(x, tile, 1).T @ rounded(d_y, tile, 1),
    )
    grouping = Grouping(CPU, 200, quantization=way)

    @jax.jit
    def grouped_products(x, kernel, d_y):
        y, backward = jax.vjp(
            lambda x, k: grouped_matmul(x, [k[None]], Groups(jnp.array([200])), grouping)[0], x, kernel
        )
        return y, *backward(d_y)

    for products in (three_products("th,hf->tf", way, x, kernel, d_y), grouped_products(x, kernel, d_y)):
        assert max(map(error, products, expected)) < 1e-3


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bth,nhd->bntd", [(2, 70, 200), (3, 200, 48), (2, 3, 70, 48)]),
        ("bntd,ndh->bth", [(2, 3, 70, 48), (3, 48, 200), (2, 70, 200)]),
    ],
)
def test_each_product_is_near_float32(way, equation, shapes):
    given = arrays(*shapes)
    for ours, exact in zip(
        three_products(equation, way, *given), three_products(equation, None, *given), strict=True
    ):
        assert 0.002 < error(ours, exact) < LIMITS[way.format]


@pytest.mark.parametrize(("name", "outlier"), [("int8", 100), ("fp8", 1e6)])
def test_tiles_beat_one_scale_where_a_channel_is_an_outlier(name, outlier):
    x, kernel = arrays((64, 1024), (1024, 64))
    x[:, 3] *= outlier
    kernel[3] /= outlier
    one_scale = by_hand(x, *x.shape, name) @ by_hand(kernel, *kernel.shape, name)
    in_tiles = jax.jit(lambda *a: matmul("th,hf->tf", *a, MatmulQuantization(name, 128)))(x, kernel)
    assert error(in_tiles, x @ kernel) < error(one_scale, x @ kernel) / 2


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_zeros_huge_values_and_odd_sizes_on_one_device_and_sharded(way):
    x, kernel, d_y = arrays((2, 131, 264), (264, 132), (2, 131, 132))
    x[0], kernel[:128], d_y[1, :128] = 0, 0, 0
    x[1, 5, 200], kernel[200, 7], d_y[1, 130, 7], x[1, 6] = 1e30, 1e4, 1e3, 1e-40
    mesh = make_mesh({"fsdp": 2, "model": 4}, jax.devices()).backend_mesh
    specs = [("fsdp",), ("fsdp", "model"), ("fsdp", None, "model")]
    placed = jax.device_put(
        [x, kernel, d_y], [NamedSharding(mesh, PartitionSpec(*model_config)) for model_config in specs]
    )
    alone, sharded = (three_products("bth,hf->btf", way, *given) for given in ((x, kernel, d_y), placed))
    assert not alone[0][0].any()
    for one, many in zip(alone, sharded, strict=True):
        assert np.isfinite(one).all()
        np.testing.assert_allclose(many, one, rtol=1e-3, atol=1e-2)
