"""A kind of mixer that the package has never seen, as docs/architecture.md says to add one.

It has a cache that is not keys and values, passes a value on to later layers, and takes an input of its own.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import decoding
from tpu_tune import UserError
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import JobSettings
from tpu_tune.model import forward
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.cache import CacheArray
from tpu_tune.model.layers.cost import SublayerCost
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.sublayer import Mixer, SublayerOutput
from tpu_tune.model.weight import Role, Weight
from tpu_tune.model.weight_table import weights
from tpu_tune.ops.sequence_layout import SequenceLayout
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.sharding.mesh import make_mesh
from tpu_tune.sharding.target import Target

HIDDEN, ROWS, TOKENS = 8, 2, 6


@dataclasses.dataclass(frozen=True)
class RunningSum(Mixer):
    """The sum of a projection over the tokens so far, plus what the last such layer gave."""

    LORA_TARGETS: ClassVar = {"sum": ()}

    def weights(self, hidden, norm):
        yield Weight.of("sum/kernel", Role.PROJECTION, ("features",), features=hidden, hidden=hidden)

    def shared_arrays(self, rows, tokens, dtype):
        return {"last": jax.ShapeDtypeStruct((rows, tokens, HIDDEN), dtype)}

    def cache_arrays(self, dtype):
        return {"total": CacheArray((HIDDEN,), dtype)}

    def forward(self, layer, x):
        def advance(terms, total):
            sums = total[:, None] + jnp.cumsum(terms, axis=1)
            return sums, sums[:, -1]

        terms, cache = layer.project("sum", x) * layer.layout.is_real[..., None], layer.cache
        y, cache = cache.recur("total", advance, terms) if cache else (jnp.cumsum(terms, axis=1), None)
        output = y * layer.params.get("gain", 1.0) + layer.shared["last"]
        return SublayerOutput([output], cache=cache, shared={"last": y})

    def cost(self, device, has_post_norm):
        (kernel,) = self.weights(device.hidden, None)
        return SublayerCost(matmuls=(device.matmul(kernel, "qkv"),), saved_bytes={})


def model_of(*layers):
    return ModelConfig(vocab=32, hidden=HIDDEN, max_positions=64, layers=layers)


SUM, WIDER_SUM = LayerConfig(RunningSum(), Mlp(width=4)), LayerConfig(RunningSum(), Mlp(width=12))
HYBRID = model_of(*[SUM, SUM, LayerConfig(Attention(heads=2, kv_heads=1, head_dim=4), Mlp(width=4))] * 2)
LAYOUT = SequenceLayout(np.indices((ROWS, TOKENS))[1], np.ones((ROWS, TOKENS), np.int32))


@pytest.fixture
def execution():
    devices = jax.devices()[:1]
    return Execution(make_mesh({"fsdp": 1}, devices).backend_mesh, Target.of_devices(devices), "float32")


def random_params(config):
    random = np.random.default_rng(0)
    return {path: random.normal(0, 0.3, w.array_shape).astype("f") for path, w in weights(config).items()}


def by_hand(config, params, gains, x):
    """One layer after another, with no loop and no stack."""

    def normed(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale

    last = 0
    for number in range(len(config.layers)):
        w = {
            w.name: params[p][w.layers.index(number)]
            for p, w in weights(config).items()
            if number in w.layers
        }
        y = jnp.cumsum(normed(x, w["pre_attention_norm/scale"]) @ w["sum/kernel"], axis=1)
        x, last = x + y * gains[number] + last, y
        h = normed(x, w["pre_ffw_norm/scale"])
        x += (jax.nn.silu(h @ w["ffw_gating/kernel"]) * (h @ w["ffw_gating_2/kernel"])) @ w[
            "ffw_linear/kernel"
        ]
    return x


def test_loops_over_unlike_layers_give_the_values_and_gradients_of_one_after_another(execution):
    config = model_of(WIDER_SUM, *[SUM, SUM, WIDER_SUM] * 2)
    arguments = (
        random_params(config),
        np.linspace(0.5, 1.5, 7, dtype="f"),
        np.ones((ROWS, TOKENS, HIDDEN), "f"),
    )

    def looped(params, gains, x):
        return forward.through_layers(config, execution, params, x, LAYOUT, {"gain": gains})[0]

    def with_gradients(function):
        return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(function(*a) / 10).sum(), (0, 1, 2)))(*arguments)

    ours, expected = with_gradients(looped), with_gradients(lambda *a: by_hand(config, *a))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, expected)


def test_decoding_from_its_cache_equals_the_whole_pass(execution):
    model = HYBRID, execution, jax.device_put(random_params(HYBRID))
    prompts = np.random.default_rng(1).integers(0, 32, (ROWS, 20))
    samples = decoding.generate(model, prompts, temperature=1.0, max_new_tokens=4, n=2)
    assert decoding.largest_error(model, samples, 24) < 1e-5


def test_it_is_planned_but_not_on_a_pipeline():
    def candidates(**settings):
        given = parse(JobSettings, {"model": "m", "seq_len": 64, "lora_targets": "sum,q_proj"} | settings)
        return ranked(given, HYBRID, parse_slice("v5e-4"))

    assert {candidate.workload.mesh["stage"] for candidate in candidates()} == {1}
    (alone, *_) = candidates(mesh="batch=4")
    adapters = 16 * (4 * (HIDDEN + HIDDEN) + 2 * (HIDDEN + 2 * 4))
    assert alone.workload.trained == adapters
    with pytest.raises(UserError, match="pass values to later ones"):
        candidates(mesh="stage=2,fsdp=2")
