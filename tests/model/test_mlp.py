import jax
import numpy as np

from tpu_tune.model.execution import Execution
from tpu_tune.model.layers import mlp
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.lora import Lora
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.sharding.mesh import make_mesh
from tpu_tune.sharding.target import Target


def test_the_mlp_in_pieces_is_the_whole_one(monkeypatch):
    layer, lora = mlp.Mlp(width=64, bias=True), Lora(2, 4.0, tuple(mlp.Mlp.LORA_TARGETS))
    weights = list(layer.weights(48, Norm()))
    weights += [adapter for weight in weights if lora.adapts(weight) for adapter in weight.adapters(2)]
    random = np.random.default_rng(0)
    params = {weight.name: random.normal(0, 0.2, weight.shape).astype("f") for weight in weights}
    x = random.normal(size=(2, 5, 48)).astype("f")
    mesh = make_mesh({"fsdp": 1}, jax.devices()[:1]).backend_mesh
    execution = Execution(mesh, Target.of_slice(parse_slice("v5e-1")), "float32")

    def run(pieces):
        monkeypatch.setattr(mlp, "ffw_pieces", lambda *_: pieces)

        def forward(params, x):
            by_name = {weight.name: weight for weight in weights}
            scope = LayerScope(
                execution=execution, layout=None, norm=Norm(), lora=lora, weights=by_name, params=params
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
