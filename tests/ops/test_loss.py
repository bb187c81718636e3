import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support.targets import CPU
from tpu_tune.ops.loss import cross_entropy
from tpu_tune.sharding.mesh import make_mesh


def mesh_of(shape):
    return make_mesh(shape, jax.devices()[: math.prod(shape.values())]).backend_mesh


@pytest.mark.parametrize(
    ("shape", "vocab", "cap"),
    [
        ({"batch": 1}, 50, None),
        ({"fsdp": 8}, 203, 3.0),
        ({"fsdp": 4, "model": 2}, 37, None),
        ({"batch": 2, "fsdp": 2, "model": 2}, 203, None),
    ],
)
def test_loss_and_gradients_match_whole_logits(shape, vocab, cap):
    random = np.random.default_rng(0)
    hidden, table = random.normal(size=(7, 13, 16)).astype("f"), random.normal(size=(vocab, 16)).astype("f")
    targets = np.where(random.random((7, 13)) < 0.6, random.integers(0, vocab, (7, 13)), -100)
    targets[2] = -100

    def whole(hidden, table):
        logits = cap * jnp.tanh(hidden @ table.T / cap) if cap else hidden @ table.T
        each = optax.softmax_cross_entropy_with_integer_labels(logits, np.maximum(targets, 0))
        return 0.3 * jnp.sum(each * (targets >= 0))

    def chunked(hidden, table):
        return 0.3 * cross_entropy(hidden, table, targets, mesh=mesh_of(shape), target=CPU, cap=cap, chunk=16)

    ours, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, table) for f in (chunked, whole))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def test_all_the_logits_are_never_built():
    tokens, vocab = 8192, 32_000
    gradient = jax.grad(lambda *a: cross_entropy(*a, mesh=mesh_of({"batch": 1}), target=CPU), (0, 1))
    shapes = [((4, tokens // 4, 16), "float32"), ((vocab, 16), "float32"), ((4, tokens // 4), "int32")]
    compiled = jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * vocab * 4 / 8
