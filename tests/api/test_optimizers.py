"""Whole runs with other optimizers than AdamW."""

import functools
import json
import shutil

import jax
import keras
import numpy as np
import optax
import pytest

import tpu_tune
from tests.support import models, runs
from tests.support.cases import slow
from tpu_tune import UserError
from tpu_tune.api import training
from tpu_tune.api.auto_config import AutoConfig
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import JobSettings
from tpu_tune.train import defaults

long = functools.partial(pytest.param, marks=[pytest.mark.slow, pytest.mark.long])
QUERY = {"lora_targets": "query", "steps": 4, "checkpoint_every": 2}
CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.lamb(optax.cosine_decay_schedule(1e-2, 4)))


def checksums(run, step):
    return json.loads((run / f"checkpoints/{step}/facts/metadata").read_text())["checksums"]


def resumed_from_step(step, train, unbroken, copy):
    shutil.copytree(unbroken.path, copy)
    for later in runs.saved(copy):
        if int(later) > step:
            shutil.rmtree(copy / "checkpoints" / later)
    return train(copy)


@pytest.fixture(scope="module")
def lion(llama, id_rows, tmp_path_factory):
    return runs.train(llama, id_rows, tmp_path_factory.mktemp("lion"), optimizer=optax.lion, **QUERY)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": optax.lion},
        slow({"optimizer": "muon", "moments": "bfloat16"}),
        slow({"optimizer": "adafactor"}),
        long({"optimizer": CLIPPED, "learning_rate": None}),
        long(
            {
                "optimizer": "muon",
                "method": "full",
                "lora_targets": None,
                "mesh": "fsdp=2,model=2",
                "simulate": 4,
            }
        ),
    ],
    ids=["lion", "muon", "adafactor", "coupled", "sharded"],
)
def test_a_run_resumes_bit_for_bit(llama, id_rows, tmp_path, settings):
    train = functools.partial(runs.train, llama, id_rows, **QUERY | settings)
    unbroken = train(tmp_path / "unbroken")
    resumed = resumed_from_step(2, train, unbroken, tmp_path / "copy")
    assert runs.losses(resumed) == runs.losses(unbroken)
    jax.tree.map(np.testing.assert_array_equal, *(runs.stored_weights(r.path) for r in (resumed, unbroken)))
    assert checksums(resumed.path, 4) == checksums(unbroken.path, 4) != checksums(unbroken.path, 2)
    assert {name.partition(".")[0] for name in checksums(resumed.path, 4)} == {"step", "weights", "optimizer"}
    assert ("learning_rate" in resumed.metrics[-1]) == (settings["optimizer"] is not CLIPPED)


@pytest.mark.parametrize("optimizer", [long("adafactor"), long("muon")])
def test_state_follows_a_pipeline_and_moving_experts(id_rows, tmp_path, monkeypatch, capsys, optimizer):
    monkeypatch.setattr(training, "move_cost", lambda _: 0)
    sizes = {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 128}
    model = models.write_model(tmp_path / "model", models.MIXTRAL | sizes)
    settings = {
        "optimizer": optimizer,
        "method": "full",
        "steps": 6,
        "learning_rate": 1e-3,
        "checkpoint_every": 3,
    }
    plain = runs.train(model, id_rows, tmp_path / "plain", **settings)
    spread = {"mesh": "stage=2,expert=2", "simulate": 4, "virtual_stages": 2, "migrate_every": 2}
    train = functools.partial(runs.train, model, id_rows, **settings, **spread)
    unbroken = train(tmp_path / "unbroken")
    assert "Moving experts" in capsys.readouterr().err
    np.testing.assert_allclose(runs.losses(unbroken), runs.losses(plain), atol=2e-3)
    assert checksums(resumed_from_step(3, train, unbroken, tmp_path / "copy").path, 6) == checksums(
        unbroken.path, 6
    )
    on_one_device = functools.partial(runs.train, model, id_rows, **settings)
    elsewhere = resumed_from_step(3, on_one_device, unbroken, tmp_path / "elsewhere")
    np.testing.assert_allclose(runs.losses(elsewhere), runs.losses(plain), atol=2e-3)


def test_the_default_learning_rates():
    def rate(**settings):
        return defaults.learning_rate(parse(JobSettings, {"model": "m", **settings}))

    assert [rate(optimizer=name) for name in ("adamw", "adafactor", "muon")] == [2e-4, 2e-4, 1e-3]
    assert (rate(optimizer="muon", method="full"), rate(optimizer="muon", learning_rate=0)) == (2e-5, 0)
    assert (rate(optimizer=optax.lion), rate(optimizer=optax.lion(1e-4))) == (2e-4, None)


def test_state_is_sharded_like_its_weights(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    model = models.write_config(tmp_path, models.MIXTRAL | sizes)
    given = {
        "model": model,
        "method": "full",
        "mesh": "expert=4,fsdp=2",
        "seq_len": 32,
        "optimizer": "adafactor",
    }
    state = AutoConfig(
        parse(JobSettings, given), open_model(str(model)).model_config, jax.devices()
    ).job.state
    query, experts = "decoder_block/attention/query/kernel", "decoder_block/experts/ffw_gating/kernel"
    assert state.optimizer["v"][query] == state.weights[query]
    factors = (state.optimizer[name][experts] for name in ("v_row", "v_col"))
    assert [a.sharding.shard_shape(a.shape) for a in factors] == [(2, 2, 128), (2, 2, 256)]


@pytest.mark.parametrize(
    ("optimizer", "state_bytes"), [("adafactor", 0), slow("muon", 4.37), slow(optax.lion, 4)]
)
def test_a_plan_counts_the_state(optimizer, state_bytes):
    """Muon has a second moment for the 9.2% of Gemma 7B that are its embeddings. Gradients take 4 bytes."""
    job = {"method": "full", "mesh": "fsdp=8", "batch_size": 8, "microbatch_size": 8, "optimizer": optimizer}
    best = tpu_tune.plan(model="gemma_7b_en", tpu="v6e-8", compile=False, **job).candidates[0]
    assert 4 * best["optimizer_gib"] / best["weights_gib"] == pytest.approx(4 + state_bytes, abs=0.03)


def test_a_run_opens_without_its_transformation_and_resumes_with_no_other(lion, llama, id_rows, tmp_path):
    assert "optimizer: optax\n" in (lion.path / "config.yaml").read_text()
    assert (tpu_tune.export(lion.path, tmp_path / "out", format="peft") / "adapter_config.json").exists()
    for optimizer, message in (
        ("adamw", "--optimizer was optax and is now adamw"),
        (functools.partial(optax.lion, weight_decay=0.1), "another optax transformation"),
    ):
        with pytest.raises(UserError, match=message):
            runs.train(llama, id_rows, lion.path, optimizer=optimizer, **QUERY, weight_decay=0)
    with pytest.raises(UserError, match="Give it to finetune again"):
        tpu_tune.finetune(lion.path / "config.yaml")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "sgd"}, "Choose from: adamw, adafactor, muon"),
        ({"optimizer": keras.optimizers.AdamW}, "is for a model's compile and fit"),
        ({"optimizer": "adafactor", "moments": "bfloat16"}, "--moments has no effect"),
        ({"optimizer": optax.lion, "weight_decay": 0.01}, "--weight-decay has no effect"),
        ({"optimizer": optax.lion(1e-4)}, "--learning-rate has no effect"),
        ({"optimizer": lambda rate: optax.sgd(1e-4)}, "do not depend on the learning rate"),
        ({"optimizer": lambda rate: optax.scale(rate)}, "point up the gradient"),
        ({"optimizer": lambda rate: optax.flatten(optax.sgd(rate, 0.9))}, "not kept by weight"),
        ({"optimizer": lambda: optax.sgd(1e-4)}, "failed with TypeError"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(llama, id_rows, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        runs.train(llama, id_rows, tmp_path / "run", **QUERY | settings)
    assert not (tmp_path / "run").exists()
