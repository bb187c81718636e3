"""Layouts on Keras models of no family of ours."""

import jax
import keras
import numpy as np
import pytest

import tpu_tune
from tpu_tune import UserError

RULES = {"words/embeddings": ["model", None], "up/kernel": [None, "model"], "down/kernel": ["model", None]}


@pytest.fixture
def mesh():
    return keras.distribution.DeviceMesh((2, 4), ("batch", "model"), jax.devices())


def build(lora=False, vocab=64):
    tokens = keras.Input((4,), dtype="int32")
    x = keras.layers.Embedding(vocab, 16, name="words")(tokens)
    x = keras.layers.Dense(32, "relu", name="up")(x)
    model = keras.Model(tokens, keras.layers.Dense(8, name="down")(x))
    for layer in model.layers[1:] if lora else ():
        layer.enable_lora(2)
    return model


def shards(variables):
    return {v.path: v.value.addressable_shards[0].data.shape for v in variables}


@pytest.mark.parametrize("lora", [False, True])
def test_a_checked_layout_passes_fit(mesh, lora):
    layout_map = tpu_tune.layout_map(mesh, RULES, lambda: build(lora))
    assert isinstance(layout_map, keras.distribution.LayoutMap)
    table = tpu_tune.check_layout(layout_map, lambda: build(lora))
    tokens = np.random.default_rng(0).integers(0, 64, (16, 4))
    with keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="batch").scope():
        model = build(lora)
        model.compile(
            keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        history = model.fit(tokens, tokens % 8, epochs=4, batch_size=8, verbose=0).history["loss"]
    assert history[-1] < history[0]
    expected = {"words/embeddings": (16, 16), "up/kernel": (16, 8), "down/kernel": (8, 8)}
    if lora:
        expected |= {
            "words/lora_embeddings_a": (16, 2),
            "up/lora_kernel_b": (2, 8),
            "down/lora_kernel_a": (8, 2),
        }
    assert expected.items() <= shards(model.weights).items()
    real = {w.path: w.value.addressable_shards[0].data.nbytes for w in model.weights}
    assert {v["path"]: v["bytes_per_device"] for v in table.to_dict()["variables"]} == real


def test_checking_allocates_nothing_then_or_later(mesh):
    def refuse(shape, dtype=None):
        raise AssertionError("a weight was initialized")

    def huge():
        layer = keras.layers.Dense(2**20, kernel_initializer=refuse, name="up")
        layer.build((1, 2**20))
        return layer

    table = tpu_tune.check_layout(tpu_tune.layout_map(mesh, {"up/kernel": [None, "model"]}), huge)
    assert table.to_dict()["variables"][0]["bytes_per_device"] == 2**40
    other = build()  # Keras initializes forgotten variables in the next stateless call.
    other.stateless_call(other.trainable_variables, other.non_trainable_variables, np.zeros((1, 4), "int32"))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"up/kernel.*|up/lora_kernel_a": [None, "model"]}, "matches the adapter up/lora_kernel_a"),
        ({"up/kernel": ["model"]}, "has 1 axes, but up/kernel has the 2"),
        ({"upp/kernel": [None, "model"]}, "matches no variable; the nearest is up/kernel"),
        ({"words/embeddings": ["model", None]}, "words/embeddings .* does not divide 63"),
        ({"up/kernel": [None, "model"], ".*/kernel": [None, None]}, "both match up/kernel"),
        ({"up/(": [None]}, "not a valid regex"),
    ],
)
def test_a_hand_made_layout_map_gets_the_same_checks(mesh, rules, message):
    layout_map = keras.distribution.LayoutMap(mesh)
    for pattern, axes in rules.items():
        layout_map[pattern] = tuple(axes)
    with pytest.raises(UserError, match=message):
        tpu_tune.check_layout(layout_map, lambda: build(lora=True, vocab=63))


def test_an_adapting_layout_is_fitted_to_the_model(mesh, tmp_path, capsys):
    (tmp_path / "rules.yaml").write_text(
        "adapt: true\nrules:\n  .*embeddings: [model, fsdp]\n  other: [model]\n"
    )
    layout_map = tpu_tune.layout_map(mesh, tmp_path / "rules.yaml", lambda: build(vocab=63))
    assert layout_map["words/embeddings"].axes == (None, "model")
    notes = capsys.readouterr().err
    assert "does not divide 63" in notes
    assert "the rule 'other' matches no variable" in notes
    assert "replicated, so that every device holds all of it: up/kernel" in notes


def test_three_dimensional_expert_weights_are_sharded(mesh):
    def experts():
        layer = keras.layers.EinsumDense("bh,ehf->bef", (8, 32), name="experts")
        layer.build((1, 16))
        return layer

    with keras.distribution.ModelParallel(
        layout_map=tpu_tune.layout_map(mesh, {".*kernel": ["model", None, None]}, experts)
    ).scope():
        assert shards(experts().weights) == {"experts/kernel": (2, 16, 32)}


def test_a_shipped_layout_by_name(mesh):
    layout_map = tpu_tune.layout_map(mesh, "gemma-tutorial")
    assert len(layout_map) == 5
    assert layout_map["decoder_block_3/attention/query/kernel"].axes == ("model", None, None)


def test_a_fallback_is_reported_as_keras_gets_it(tmp_path, capsys):
    mesh = keras.distribution.DeviceMesh((2, 4), ("fsdp", "model"), jax.devices())
    (tmp_path / "rules.yaml").write_text("adapt: true\nrules:\n  .*embeddings: [model, fsdp]\n")
    layout_map = tpu_tune.layout_map(mesh, tmp_path / "rules.yaml", lambda: build(vocab=63))
    assert layout_map["words/embeddings"].axes == (None, "fsdp")
    assert "so it is not split over that axis" in capsys.readouterr().err


def test_a_mesh_with_other_names_is_reported(capsys):
    tpu_tune.layout_map(keras.distribution.DeviceMesh((2, 4), ("data", "tensor"), jax.devices()))
    assert "names none of the mesh's axes" in capsys.readouterr().err


def test_a_users_own_seq_axis_splits_only_what_their_rules_name():
    mesh = keras.distribution.DeviceMesh((2, 4), ("fsdp", "seq"), jax.devices())
    table = tpu_tune.check_layout(tpu_tune.layout_map(mesh, {"up/kernel": ["fsdp", None]}), build)
    (up,) = (v for v in table.to_dict()["variables"] if v["rule"])
    assert (up["axes"], up["bytes_per_device"]) == (["fsdp", None], 16 * 32 * 4 // 2)
