import dataclasses

import jax
import numpy as np

from tests.support import models
from tpu_tune.families import recognize
from tpu_tune.model.block import Context, block, rotations
from tpu_tune.model.config import Lora, lora_targets, weights


def test_the_feed_forward_in_pieces_is_the_whole_one():
    model_config = dataclasses.replace(
        recognize(models.LLAMA, "llama")[1], lora=Lora(2, 4.0, lora_targets(["all"]))
    )
    random = np.random.default_rng(0)
    params = {
        path: random.normal(0, 0.2, w.shape).astype("f")
        for path, w in weights(model_config).items()
        if w.stacked
    }
    x, angles = (
        random.normal(size=(2, 5, 48)).astype("f"),
        rotations(model_config, np.arange(10).reshape(2, 5)),
    )

    @jax.jit(static_argnums=0)
    def run(pieces):
        out, backward = jax.vjp(
            lambda p, x: block(
                model_config,
                p,
                x,
                Context(None, None, angles, None, lambda y, _: y, pieces),
                lambda q, k, v, _: q,
            )[0],
            params,
            x,
        )
        return jax.tree.leaves((out, backward(np.cos(x))))

    for in_pieces, whole in zip(run(4), run(1), strict=True):
        np.testing.assert_allclose(in_pieces, whole, atol=2e-5)
