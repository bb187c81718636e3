import jax.numpy as jnp
import keras
import numpy as np
import pytest

import tpu_tune
from tests.support import models, reference, runs
from tpu_tune.model.layers.rope import Rope

IDS = np.random.default_rng(0).integers(0, models.VOCAB, (2, 20))


@pytest.mark.parametrize(
    ("config", "mesh"),
    [(models.LLAMA, "fsdp=2,model=4"), (models.GEMMA, "model=8"), (models.MISTRAL, "fsdp=8")],
    ids=["llama", "gemma", "mistral"],
)
def test_logits_match_the_reference(tmp_path, config, mesh):
    model = tpu_tune.load(models.write_model(tmp_path, config), mesh=mesh)
    expected = [reference.logits(*reference.read_model(tmp_path), ids) for ids in IDS]
    np.testing.assert_allclose(model(IDS), expected, atol=1e-4)


def test_it_is_a_keras_model_with_keras_hub_names_and_axes(gemma):
    model = tpu_tune.load(gemma, mesh="fsdp=2", simulate=2)
    assert isinstance(model, keras.Model)
    assert {path: array.shape for path, array in runs.weights(model).items() if "norm" not in path} == {
        "token_embedding/embeddings": (301, 72),
        "decoder_block/attention/query/kernel": (2, 9, 72, 8),
        "decoder_block/attention/key/kernel": (2, 3, 72, 8),
        "decoder_block/attention/value/kernel": (2, 3, 72, 8),
        "decoder_block/attention/attention_output/kernel": (2, 9, 8, 72),
        "decoder_block/ffw_gating/kernel": (2, 72, 64),
        "decoder_block/ffw_gating_2/kernel": (2, 72, 64),
        "decoder_block/ffw_linear/kernel": (2, 64, 72),
    }
    np.testing.assert_allclose(model.predict(IDS, verbose=0), model(IDS), atol=1e-5)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(IDS, IDS[:, ::-1], epochs=3, verbose=0).history["loss"]
    assert history[-1] < history[0]


def test_assigned_weights_stay_sharded(llama):
    variable = tpu_tune.load(llama, mesh="fsdp=8").weights[0]
    variable.assign(np.zeros(variable.shape, "f"))
    assert variable.value.addressable_shards[0].data.shape == (301, 6)


def test_a_packed_example_does_not_see_its_neighbours(llama):
    model = tpu_tune.load(llama, simulate=1)
    tokens = np.stack([IDS[0], IDS[0]])
    tokens[1, 6:13] = IDS[1, 6:13]
    segments = np.repeat([[1, 2, 3]] * 2, [6, 7, 7], axis=1)
    positions = np.array([[*range(6), *range(7), *range(7)]] * 2)
    logits = np.array(model({"token_ids": tokens, "positions": positions, "segment_ids": segments}))
    np.testing.assert_array_equal(logits[0, segments[0] != 2], logits[1, segments[0] != 2])
    assert np.abs(logits[0, 6:13] - logits[1, 6:13]).max() > 0.1
    np.testing.assert_allclose(
        logits[0, 13:], reference.logits(*reference.read_model(llama), IDS[0, 13:]), atol=1e-4
    )


def test_rotary_positions_are_never_bfloat16(llama):
    cos, _ = Rope(500.0).rotation(jnp.array([[4097, 4098]]), 8)
    np.testing.assert_allclose(cos[0, 0, :, 0], np.cos([4097, 4098]), atol=1e-5)
    # Attention depends on distances alone, and bfloat16 would round all these positions to a few values.
    model = tpu_tune.load(llama, dtype="bfloat16", simulate=1)
    near, far = (model({"token_ids": IDS, "positions": np.arange(20)[None] + start}) for start in (0, 8000))
    assert np.abs(near - far).mean() < 0.05 * np.abs(near).mean()
