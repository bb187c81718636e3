"""Qwen3-MoE with dense layers among its sparse ones. tests/peers holds it against transformers."""

import numpy as np
import pytest

import tpu_tune
from tests.support import models, reference, runs
from tpu_tune import UserError

MESH = {"mesh": "fsdp=2,expert=2,model=2", "simulate": 8}
IDS = np.random.default_rng(0).integers(4, models.VOCAB, (2, 12))
ALTERNATING = models.QWEN3_MOE | {"num_hidden_layers": 8, "mlp_only_layers": [0, 2, 4, 6]}


def test_logits(tmp_path):
    model = tpu_tune.load(models.write_model(tmp_path, models.QWEN3_MOE), **MESH)
    expected = [reference.logits(*reference.read_model(tmp_path), ids) for ids in IDS]
    np.testing.assert_allclose(model(IDS), expected, atol=1e-4)


@pytest.mark.slow
def test_full_tuning_is_the_same_on_a_mesh_and_in_an_interleaved_pipeline(tmp_path, id_rows):
    model = models.write_model(tmp_path / "model", ALTERNATING)
    usual = {"method": "full", "steps": 3, "learning_rate": 1e-3}
    pipeline = {"mesh": "stage=2,expert=2", "virtual_stages": 2, "simulate": 4}
    on_a_mesh = runs.train(model, id_rows, tmp_path / "mesh", **usual, **MESH)
    pipelined = runs.train(model, id_rows, tmp_path / "pipeline", **usual, **pipeline)
    np.testing.assert_allclose(runs.losses(pipelined), runs.losses(on_a_mesh), atol=1e-4)
    assert np.shape(pipelined.metrics[0]["expert_load"]) == (4, 4)
    assert pipelined.metrics[0]["expert_load"] == on_a_mesh.metrics[0]["expert_load"]
    exported = reference.read_model(pipelined.export(tmp_path / "export", dtype="float32"))
    np.testing.assert_allclose(on_a_mesh.model(IDS)[0], reference.logits(*exported, IDS[0]), atol=2e-3)


def plan(folder, config, **settings):
    model = models.write_config(folder, config)
    return tpu_tune.plan(model=model, tpu="v5e-8", compile=False, seq_len=512, batch_size=8, **settings)


def test_a_plan_lies_between_those_of_its_kinds_of_layer(tmp_path):
    large = ALTERNATING | {"hidden_size": 2048, "intermediate_size": 1024, "moe_intermediate_size": 2048}
    settings = {"mesh": MESH["mesh"], "microbatch_size": 8, "recompute": "ffw"}
    dense, mixed, sparse = (
        plan(tmp_path, large | {"mlp_only_layers": numbers}, **settings).step_seconds
        for numbers in ([0, 1, 2, 3, 4, 5], [0, 2, 4, 6], [0, 1])
    )
    assert dense < mixed < sparse
    assert mixed == pytest.approx((dense + sparse) / 2, rel=0.01)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (models.QWEN3_MOE, {"mesh": "stage=2,fsdp=4"}, "pattern that does not repeat.*Use fsdp"),
        (ALTERNATING, {"mesh": "stage=8"}, "4 repeats of 2 layers"),
        (
            ALTERNATING,
            {"mesh": "stage=2,fsdp=4", "virtual_stages": 4},
            "the 2 repeats of 2 layers of a stage",
        ),
    ],
)
def test_a_pipeline_cuts_only_between_repeats(tmp_path, config, settings, message):
    with pytest.raises(UserError, match=message):
        plan(tmp_path, config, **settings)
