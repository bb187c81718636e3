"""Keras's distribution objects as the mesh and the layout. Keras's own shardings are the reference."""

import shlex

import jax
import numpy as np
import pytest
import yaml
from jax.sharding import NamedSharding, PartitionSpec
from keras.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel

import tpu_tune
from tests.support import models, reference, runs
from tpu_tune import UserError
from tpu_tune.cli.main import main
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import LoadSettings

IDS = np.arange(4, 24)[None]
TUTORIAL = {
    "token_embedding/embeddings": ("model", None),
    "decoder_block.*attention.*(query|key|value).*kernel": ("model", None, None),
    "decoder_block.*attention_output.*kernel": ("model", None, None),
    "decoder_block.*ffw_gating.*kernel": (None, "model"),
    "decoder_block.*ffw_linear.*kernel": ("model", None),
}
TWO_AXES = {"token_embedding/embeddings": ("tp", "dp"), "decoder_block.*ffw_linear/kernel": ("dp", "tp")}


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    sizes = {"vocab_size": 304, "num_attention_heads": 8, "num_key_value_heads": 8}
    return models.write_model(tmp_path_factory.mktemp("even"), models.GEMMA | sizes)


def layout_map(rules, shape=(1, 8), axes=("batch", "model"), devices=None):
    result = LayoutMap(DeviceMesh(shape, axes, devices))
    result.update(rules)
    return result


def assert_placed_as_in_keras(model, rules):
    for path, array in model.snapshot()[2].items():
        if "lora" in path:  # Adapters follow their kernel.
            continue
        axes = rules[path].axes if rules[path] else ()
        spec = PartitionSpec(None, *axes) if path.startswith("decoder_block") else PartitionSpec(*axes)
        theirs = NamedSharding(rules.device_mesh.backend_mesh, spec)
        assert array.sharding.devices_indices_map(array.shape) == theirs.devices_indices_map(array.shape), (
            path
        )
        assert list(array.sharding.mesh.devices.flat) == list(theirs.mesh.devices.flat)


def test_the_current_distribution_places_the_weights(even):
    rules = layout_map(TUTORIAL)
    with ModelParallel(layout_map=rules, batch_dim_name="batch").scope():
        assert_placed_as_in_keras(tpu_tune.load(even), rules)
        assert tpu_tune.describe_layout(even).rules.axes == TUTORIAL
        assert tpu_tune.describe_layout(even, layout="default").mesh_shape["model"] == 8
        assert tpu_tune.describe_layout(even, mesh="model=2").mesh_shape["model"] == 2


def test_a_mesh_keeps_its_devices_and_their_order_under_any_names(even):
    devices = [jax.devices()[n] for n in (6, 1, 4, 3)]
    rules = layout_map(TWO_AXES, (2, 2), ("tp", "dp"), devices)
    with ModelParallel(layout_map=rules, batch_dim_name="dp").scope():
        model = tpu_tune.load(even)
    assert_placed_as_in_keras(model, rules)
    np.testing.assert_allclose(
        model(IDS)[0], reference.logits(*reference.read_model(even), IDS[0]), atol=1e-4
    )


def test_data_parallel_replicates_over_its_own_devices(even):
    with DataParallel(devices=jax.devices()[2:4]).scope():
        arrays = tpu_tune.load(even).snapshot()[2].values()
    assert all(a.is_fully_replicated and a.devices() == set(jax.devices()[2:4]) for a in arrays)


@pytest.mark.parametrize(
    ("axes", "rules", "ours"),
    [
        (("data", "model"), TUTORIAL, {"batch": 2, "model": 4}),
        (("model", "data"), TUTORIAL, {"model": 2, "batch": 4}),
        (("dp", "tp"), TWO_AXES, {"fsdp": 2, "model": 4}),
        (("batch", "model"), {"token_embedding/embeddings": ("model", "batch")}, {"fsdp": 2, "model": 4}),
        (("fsdp", "tensor"), {"token_embedding/embeddings": ("tensor", "fsdp")}, {"fsdp": 2, "model": 4}),
    ],
)
def test_a_layout_map_or_a_mesh_with_a_dict(even, axes, rules, ours):
    for settings in (
        {"layout": layout_map(rules, (2, 4), axes)},
        {"mesh": DeviceMesh((2, 4), axes), "layout": rules},
    ):
        shape = tpu_tune.describe_layout(even, **settings).mesh_shape
        assert {axis: size for axis, size in shape.items() if size > 1} == ours


def test_our_own_default_map_is_the_default_layout(gemma):
    ours = tpu_tune.layout_map(DeviceMesh((2, 4), ("fsdp", "model")))
    assert tpu_tune.describe_layout(gemma, layout=ours).rules.name == "default"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"layout": layout_map({"ffw_linear": ("model", None)})}, "must match the whole path"),
        (lambda: {"layout": {"token_embedding/embeddings": ("model",)}, "mesh": "model=8"}, "has 1 axes"),
        (lambda: {"layout": {"token_embedding/embeddings": ("modle", None)}}, "Did you mean 'model'"),
        (lambda: {"layout": {"(": (None,)}}, "not a valid regex"),
        (lambda: {"layout": {"token_embedding/embeddings": "model"}}, "an entry for each dimension"),
        (lambda: {"layout": 3}, "a mapping from each regex"),
        (lambda: {"layout": "{'a': [None]}"}, "write that mapping in JSON"),
        (lambda: {"layout": DataParallel()}, r"distribution\.scope"),
        (lambda: {"mesh": DeviceMesh((2, 2, 2), ("data", "tp", "ep"))}, "Cannot tell what the axes"),
        (lambda: {"mesh": DeviceMesh((8,), ("model",)), "simulate": 2}, "8 cpu device.*--simulate 2"),
        (lambda: {"mesh": DeviceMesh((8,), ("model",)), "device": "tpu"}, "8 cpu device.*--device tpu"),
    ],
)
def test_mistakes(even, settings, message):
    with pytest.raises(UserError, match=message):
        tpu_tune.load(even, **settings())


def test_an_error_says_that_the_rules_are_the_distributions(gemma):
    with (
        ModelParallel(layout_map=layout_map(TUTORIAL)).scope(),
        pytest.raises(UserError, match="Layout of Keras's current distribution does not fit"),
    ):
        tpu_tune.load(gemma)


def test_a_plan_takes_it_and_prints_a_command_with_the_rules(even):
    with ModelParallel(layout_map=layout_map(TUTORIAL)).scope():
        plan = tpu_tune.plan(model=even, tpu="v5e-8", compile=False)
        smaller = tpu_tune.plan(model=even, tpu="v5e-4", compile=False)
    assert (plan.mesh["model"], np.prod(list(smaller.mesh.values()))) == (8, 4)
    words = shlex.split(plan.command)
    layout = parse(LoadSettings, {"model": "m", "layout": words[words.index("--layout") + 1]}).layout
    assert layout.mapping == {pattern: list(axes) for pattern, axes in TUTORIAL.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "shape", "axes", "mesh"),
    [
        pytest.param(TUTORIAL, (1, 2), ("dp", "model"), {"model": 2}, marks=pytest.mark.long),
        (TWO_AXES, (2, 2), ("tp", "dp"), {"fsdp": 2, "model": 2}),
    ],
)
def test_a_run_takes_it_and_the_command_resumes(even, id_rows, tmp_path, rules, shape, axes, mesh):
    count = int(np.prod(shape))
    rules = layout_map(rules, shape, axes, jax.devices()[:count])
    with ModelParallel(layout_map=rules, batch_dim_name="dp").scope():
        run = runs.train(even, id_rows, tmp_path / "run", steps=1, simulate=None)
        assert_placed_as_in_keras(run.model, rules)
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    assert {axis: size for axis, size in config["mesh"].items() if size > 1} == mesh
    assert list(config["layout"]) == list(rules)
    assert main(["train", str(run.path / "config.yaml"), "--steps", "2", "--simulate", str(count)]) == 0
    assert yaml.safe_load((run.path / "config.yaml").read_text())["layout"] == config["layout"]
    plain = runs.train(even, id_rows, tmp_path / "plain", steps=2)
    np.testing.assert_allclose(runs.losses(run), runs.losses(plain), rtol=1e-4)
