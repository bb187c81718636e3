import jax
import numpy as np
import pytest

from tests.support.cases import slow
from tpu_tune.model.execution import Execution
from tpu_tune.model.layers import mlp
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.lora import NORMS, Lora
from tpu_tune.model.lora_dropout import LAYER_NUMBER
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.sharding.mesh import make_mesh
from tpu_tune.sharding.target import Target


@pytest.mark.parametrize("variants", [{}, slow({"use_dora": True, "dropout": 0.2})], ids=["lora", "dora"])
def test_the_mlp_in_pieces_is_the_whole_one(monkeypatch, variants):
    layer, lora = mlp.Mlp(width=64, bias=True), Lora(2, 4.0, tuple(mlp.Mlp.LORA_TARGETS), **variants)
    weights = list(layer.weights(48, Norm()))
    magnitudes = [weight.magnitude() for weight in weights if lora.use_dora and lora.adapts(weight)]
    weights += magnitudes
    weights += [adapter for weight in weights if lora.adapts(weight) for adapter in weight.adapters(2)]
    random = np.random.default_rng(0)
    params = {weight.name: random.normal(0, 0.2, weight.shape).astype("f") for weight in weights}
    x = random.normal(size=(2, 5, 48)).astype("f")
    inputs = {
        weight.name + NORMS: random.uniform(0.2, 0.4, weight.shape).astype("f") for weight in magnitudes
    }
    inputs[LAYER_NUMBER] = np.int32(1)
    seeds = random.integers(2**32, size=(2, 5), dtype=np.uint32) if lora.dropout else None
    mesh = make_mesh({"fsdp": 1}, jax.devices()[:1]).backend_mesh
    execution = Execution(mesh, Target.of_slice(parse_slice("v5e-1")), "float32")

    def run(pieces):
        monkeypatch.setattr(mlp, "ffw_pieces", lambda *_: pieces)

        def forward(params, x):
            by_name = {weight.name: weight for weight in weights}
            scope = LayerScope(
                execution=execution,
                layout=None,
                norm=Norm(),
                lora=lora,
                weights=by_name,
                params=params | jax.tree.map(jax.numpy.asarray, inputs),
                dropout_seeds=seeds,
            )
            terms = layer.forward(scope, x).terms
            assert len(terms) == pieces
            return sum(terms)

        @jax.jit
        def with_gradients():
            out, backward = jax.vjp(forward, params, x)
            return jax.tree.leaves((out, backward(np.cos(x))))

        return with_gradients()

    for in_pieces, whole in zip(run(4), run(1), strict=True):
        np.testing.assert_allclose(in_pieces, whole, atol=2e-5)
