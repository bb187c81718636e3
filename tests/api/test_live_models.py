"""A run or a model as an argument stands for its present weights."""

import json
import shutil
import socket
import tracemalloc

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import safetensors.numpy
import yaml

import tpu_tune
from tests.support import models, presets, processes, reference, runs
from tests.support.cases import slow
from tpu_tune import UserError
from tpu_tune.api.device_memory import free_devices
from tpu_tune.checkpoints.formats import safetensors_files
from tpu_tune.cli.main import main

IDS = np.arange(4, 24)[None]
ROWS = models.random_examples(8)
NORM = "final_normalization/scale"


def change(model, ending, scale=0.1):
    """Adds noise to the weights whose paths have this ending."""
    random = np.random.default_rng(0)
    for variable in model.weights:
        if variable.path.endswith(ending):
            noise = scale * random.normal(size=variable.shape)
            variable.assign((variable.numpy().astype("f") + noise).astype("f"))
    return model


def assert_holds(folder, model):
    """By the NumPy reference, for an export as hf."""
    np.testing.assert_allclose(
        reference.logits(*reference.read_model(folder), IDS[0]), model(IDS)[0], atol=2e-4
    )


def config_of(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


def base_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.fixture
def run(llama, id_rows, tmp_path):
    return runs.train(llama, id_rows, tmp_path / "run", steps=1)


def test_after_fit_a_run_exports_and_evaluates_the_new_weights(run, llama, tmp_path):
    before = np.asarray(run.model(IDS))
    run.model.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    run.model.fit(IDS, IDS + 1, verbose=0)
    assert np.abs(run.model(IDS) - before).max() > 0.1
    merged = run.export(tmp_path / "hf")
    assert_holds(merged, run.model)
    assert "loss" not in (merged / "README.md").read_text()
    loss, _ = reference.mean_loss(*reference.read_model(merged), ROWS)
    assert tpu_tune.evaluate(run, ROWS, seq_len=32)["loss"] == pytest.approx(loss, rel=1e-4)
    assert base_of(run.export(tmp_path / "peft", format="peft")) == str(llama)
    stored = run.export(tmp_path / "stored", checkpoint=1)
    np.testing.assert_allclose(reference.logits(*reference.read_model(stored), IDS[0]), before[0], atol=2e-4)


@pytest.mark.slow
def test_an_untouched_run_is_its_folder_until_that_moves_on(run, llama, id_rows, tmp_path):
    logits = np.asarray(run.model(IDS))
    first = tpu_tune.export(run, tmp_path / "first")
    assert "step: 1" in (first / "README.md").read_text()
    assert tpu_tune.report(run, samples=0).path == run.path / "report.html"
    runs.train(llama, id_rows, run.path, steps=2, keep_checkpoints=1)
    later = run.export(tmp_path / "later")
    assert (later / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()
    np.testing.assert_array_equal(run.model(IDS), logits)


def test_changes_outlast_a_runs_time_off_the_devices(run, tmp_path):
    logits = np.asarray(change(change(run.model, "lora_b"), NORM)(IDS))
    free_devices()
    assert "model" not in vars(run)
    merged = run.export(tmp_path / "hf")
    np.testing.assert_array_equal(run.model(IDS), logits)
    assert_holds(merged, run.model)


def test_a_model_that_is_held_stays_the_runs(run, tmp_path):
    model = run.model
    free_devices()
    assert_holds(tpu_tune.export(run, tmp_path / "hf"), model)
    change(model, "lora_b")
    assert_holds(run.export(tmp_path / "changed"), model)
    assert run.model is model
    backbone = model.backbone
    del model
    free_devices()
    assert run.model.backbone is backbone


def test_an_adapter_on_changed_weights_brings_its_base(run, tmp_path):
    model = change(run.model, NORM)
    adapter = tpu_tune.export(model, tmp_path / "peft", format="peft")
    assert base_of(adapter) == str(adapter / "base")
    np.testing.assert_allclose(tpu_tune.load(adapter, simulate=1)(IDS), model(IDS), atol=1e-5)


def test_a_model_whose_files_are_gone(llama, tmp_path):
    model = tpu_tune.load(shutil.copytree(llama, tmp_path / "base"), mesh="fsdp=2", simulate=2)
    (tmp_path / "base/model.safetensors").unlink()
    out = tpu_tune.export(model, tmp_path / "hf")
    theirs, ours = (safetensors.numpy.load_file(folder / "model.safetensors") for folder in (llama, out))
    assert theirs.keys() == ours.keys()
    assert all(np.array_equal(theirs[name], ours[name]) for name in theirs)


@pytest.mark.parametrize("ending", ["lora_b", slow("ffw_linear/kernel")])
def test_small_updates_survive_bfloat16(id_rows, tmp_path, ending):
    tensors = {name: a.astype(jnp.bfloat16) for name, a in models.random_tensors(models.LLAMA).items()}
    base = models.write_model(tmp_path / "base", models.LLAMA, tensors=tensors)
    model = runs.train(base, id_rows, tmp_path / "run", steps=1, learning_rate=0).model
    change(model, ending, scale=3e-5)
    name = "model.layers.0.mlp.down_proj.weight"
    exact, rounded = (
        safetensors_files.list_tensors(
            tpu_tune.export(model, tmp_path / folder, dtype=dtype) / "model.safetensors"
        )[name].map()
        for folder, dtype in (("exact", "float32"), ("usual", None))
    )
    assert rounded.dtype == jnp.bfloat16
    update, kept = (weights.astype("f") - tensors[name].astype("f") for weights in (exact, rounded))
    nearest = exact.astype(jnp.bfloat16).astype("f") - tensors[name].astype("f")
    assert np.vdot(kept, update) / np.vdot(update, update) == pytest.approx(1, abs=0.3)
    assert np.vdot(nearest, update) / np.vdot(update, update) < 0.6


@pytest.mark.slow
def test_an_export_holds_a_few_layers_at_a_time(tmp_path, monkeypatch):
    config = models.LLAMA | {"num_hidden_layers": 48, "intermediate_size": 2048}
    model = change(tpu_tune.load(models.write_model(tmp_path / "base", config), simulate=2), NORM)
    monkeypatch.setattr(safetensors_files.write_model, "__defaults__", (2**20,))
    tpu_tune.export(model, tmp_path / "compiled")
    tracemalloc.start()
    tpu_tune.export(model, tmp_path / "hf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < max(array.nbytes for array in runs.weights(model).values()) / 4


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["lora_b", ("lora_b", NORM)], ids=["adapters", "base"])
def test_finetune_goes_on_from_the_present_weights_and_its_folder_stands_alone(run, llama, tmp_path, ending):
    model = change(run.model, ending)
    loss, _ = reference.mean_loss(*reference.read_model(run.export(tmp_path / "hf")), ROWS)
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    settings = {"packing": False, "schedule": "constant"}
    second = runs.train(model, data, tmp_path / "second", steps=1, **settings)
    assert runs.losses(second) == [pytest.approx(loss, rel=1e-4)]
    assert config_of(second)["record"]["source"] == (str(llama) if ending == "lora_b" else "./source")
    expected = runs.losses(runs.train(run, data, tmp_path / "second", steps=2, **settings))
    with pytest.raises(UserError, match="a model in memory, with other weights"):
        runs.train(change(model, "lora_a"), data, tmp_path / "second", steps=3, **settings)

    shutil.rmtree(run.path)
    command = ["train", str(second.path / "config.yaml"), "--simulate", "1", "--steps", "3"]
    assert main(command) == 0
    assert runs.losses(second)[:2] == expected
    resumed = runs.losses(second)
    shutil.rmtree(second.path / "checkpoints")  # As after a kill before the first one.
    assert main(command) == 0
    assert runs.losses(second) == resumed


@pytest.mark.slow
@pytest.mark.long
def test_full_tuning_merges_the_models_adapters(run, tmp_path):
    loss, _ = reference.mean_loss(
        *reference.read_model(tpu_tune.export(change(run.model, "lora_b"), tmp_path / "hf")), ROWS
    )
    full = runs.train(run, ROWS, tmp_path / "full", steps=1, method="full", packing=False)
    assert runs.losses(full) == [pytest.approx(loss, rel=1e-4)]


@pytest.mark.slow
@pytest.mark.long
def test_a_quantized_model_merges_into_the_original_weights_unless_they_changed(llama, id_rows, tmp_path):
    run = runs.train(llama, id_rows, tmp_path / "run", steps=1, quantize="int4")
    from_folder, from_memory = run.export(tmp_path / "a"), tpu_tune.export(run.model, tmp_path / "b")
    assert (from_memory / "model.safetensors").read_bytes() == (
        from_folder / "model.safetensors"
    ).read_bytes()
    assert_holds(tpu_tune.export(change(run.model, NORM), tmp_path / "c"), run.model)


@pytest.mark.slow
def test_other_functions_take_a_run_or_a_model(run, tmp_path, capsys):
    model = change(run.model, "lora_b")
    copy = tpu_tune.load(run, simulate=1)
    np.testing.assert_array_equal(copy(IDS), model(IDS))
    assert_holds(tpu_tune.export(copy, tmp_path / "hf"), model)
    assert "--lora-rank 16" in tpu_tune.plan(model=model, tpu="v5e-1", compile=False).command
    assert "lora_a" in str(tpu_tune.describe_layout(model, mesh="fsdp=2"))
    assert tpu_tune.inspect_data(run, ["Some text."]).to_dict()
    name = "model.layers.0.self_attn.q_proj.weight"
    grown = reference.read_model(tpu_tune.grow(model, tmp_path / "grown", drop_layers=0))[1]
    np.testing.assert_array_equal(grown[name], reference.read_model(tmp_path / "hf")[1][name])
    tpu_tune.report(run, samples=0)
    assert "whose last weights are not the run's in memory" in capsys.readouterr().err


def test_mistakes(run, llama, id_rows, tmp_path):
    plain, out = tpu_tune.load(llama, simulate=1), tmp_path / "out"
    for call, message in (
        (lambda: tpu_tune.export(plain, out, format="peft"), "has no adapters"),
        (lambda: tpu_tune.export(plain, out, checkpoint="best"), "this is a model in memory"),
        (lambda: tpu_tune.export(plain, out, model=llama), "These weights are in memory"),
        (lambda: tpu_tune.export(plain, llama), "holds a model"),
        (lambda: tpu_tune.export(keras.Sequential(), out), "Cannot export a Sequential"),
        (lambda: tpu_tune.load(keras.Sequential()), "cannot be a Sequential"),
        (lambda: runs.train("m.keras", id_rows, out), "Only tpu_tune.load opens a .keras file"),
        (lambda: tpu_tune.report(plain), "a CausalLM has no such record"),
        (lambda: runs.train(run.model, id_rows, out, lora_rank=2), "adapters have --lora-rank 16"),
    ):
        with pytest.raises(UserError, match=message):
            call()
    assert not (out / "config.yaml").exists()


def test_finetune_takes_our_models_lora_and_sequence_length(llama, id_rows, tmp_path, capsys):
    model = tpu_tune.load(llama, simulate=1)
    model.backbone.enable_lora(16, ["all"], lora_alpha=32)  # The step that other tests have compiled.
    model.backbone.token_embedding.trainable = True
    model.preprocessor.sequence_length = 32
    run = runs.train(model, id_rows, tmp_path / "run", steps=1, seq_len=None)
    assert (config_of(run)["seq_len"], config_of(run)["record"]["source"]) == (32, str(llama))
    assert "does not follow `trainable`, which is set for token_embedding/" in capsys.readouterr().err

    model = tpu_tune.load(llama, simulate=1)
    model.backbone.enable_lora(4)
    command = tpu_tune.plan(model=model, tpu="v5e-1", compile=False).command
    assert "--lora-rank 4 --lora-alpha 4.0 --lora-targets query,value" in command
    adapter = tpu_tune.export(change(model, "lora_b"), tmp_path / "peft", format="peft")
    assert base_of(adapter) == str(llama)
    np.testing.assert_allclose(tpu_tune.load(adapter, simulate=1)(IDS), model(IDS), atol=1e-5)


@pytest.mark.slow
def test_a_model_from_a_keras_file_needs_no_other_files(llama, tmp_path):
    model = tpu_tune.load(shutil.copytree(llama, tmp_path / "base"), simulate=1)
    model.backbone.enable_lora(16, ["all"], lora_alpha=32)
    change(model, "lora_b").save(tmp_path / "model.keras")
    shutil.rmtree(tmp_path / "base")
    again = tpu_tune.load(tmp_path / "model.keras", simulate=1)
    assert_holds(merged := tpu_tune.export(again, tmp_path / "hf"), model)
    adapter = tpu_tune.export(again, tmp_path / "peft", format="peft")
    assert base_of(adapter) == str(adapter / "base")
    loss, _ = reference.mean_loss(*reference.read_model(merged), ROWS)
    run = runs.train(again, ROWS, tmp_path / "run", steps=1, packing=False)
    assert runs.losses(run) == [pytest.approx(loss, rel=1e-4)]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"method": "full"}, {"add_tokens": ["<new>"]}, {"modules_to_save": ["lm_head"]}],
    ids=str,
)
def test_other_kinds_of_runs_with_changed_weights(llama, id_rows, tmp_path, settings):
    run = runs.train(llama, id_rows, tmp_path / "run", steps=1, **settings)
    if settings.get("method") == "full":
        run.model.backbone.enable_lora(4)
    logits = np.asarray(change(run.model, ("lora_b", "embeddings", "tokens", NORM))(IDS))
    free_devices()
    merged = run.export(tmp_path / "hf")
    np.testing.assert_array_equal(run.model(IDS), logits)
    assert_holds(merged, run.model)
    adapter = run.export(tmp_path / "peft", format="peft")
    np.testing.assert_allclose(tpu_tune.load(adapter, simulate=1)(IDS), logits, atol=1e-4)
    second = runs.train(run, id_rows, tmp_path / "second", steps=1, learning_rate=0)
    for folder in (second.path, second.path / "start"):
        np.testing.assert_allclose(tpu_tune.load(folder, simulate=1)(IDS), logits, atol=1e-4)


@pytest.mark.slow
def test_finetune_takes_a_kerashub_models_lora_and_sequence_length(tmp_path, capsys):
    model = presets.causal_lm("gemma")
    model.backbone.enable_lora(4)
    model.preprocessor.sequence_length = 32
    change(model, "lora_kernel_b")
    run = runs.train(model, [{"input_ids": IDS[0].tolist()}] * 8, tmp_path / "run", steps=1, seq_len=None)
    config = config_of(run)
    taken = [config[name] for name in ("lora_rank", "lora_alpha", "lora_targets", "seq_len")]
    assert taken == [4, 4, ["query", "value"], 32]
    logprobs = reference.log_softmax(presets.logits(model.backbone, IDS)[0, :-1])
    assert runs.losses(run) == [pytest.approx(-logprobs[np.arange(19), IDS[0, 1:]].mean(), rel=1e-4)]

    plan = tpu_tune.plan(model=model, tpu="v5e-1", compile=False, lora_rank=8, seq_len=64)
    assert all(words in plan.command for words in ("--lora-rank 8", "--lora-alpha 8", "--seq-len 64"))
    assert "win over the model's own --seq-len 32 --lora-rank 4" in capsys.readouterr().err
    assert "--lora" not in tpu_tune.plan(model=model, tpu="v5e-1", compile=False, method="full").command


@pytest.mark.slow
def test_kerashubs_other_names_for_the_targets(capsys):
    model = presets.causal_lm("llama2")
    model.backbone.enable_lora(2, ["key", "feedforward_gate_dense", "token_embedding"])
    paths = [
        placement.variable.path for placement in tpu_tune.describe_layout(model, mesh="fsdp=2").placements
    ]
    assert [path for path in paths if "lora_a" in path] == [
        "decoder_block/attention/key/lora_a",
        "decoder_block/ffw_gating/lora_a",
    ]
    assert "adapters on token_embedding are merged" in capsys.readouterr().err


ON_TWO_HOSTS = """
import sys, numpy as np, tpu_tune
base, data, out, coordinator, index = sys.argv[1:]
hosts = dict(coordinator=coordinator, num_processes=2, process_id=int(index), simulate=2, mesh="fsdp=4")
run = tpu_tune.finetune(model=base, data=data, output=f"{out}/run", steps=1, seq_len=32, **hosts)
tpu_tune.export(run.model, f"{out}/same")
for variable in run.model.weights:
    if variable.path.endswith("ffw_linear/kernel"):
        variable.assign(variable.value * 2)
run.export(f"{out}/peft", format="peft")
tpu_tune.finetune(model=run, data=data, output=f"{out}/second", steps=1, seq_len=32, **hosts)
"""


@pytest.mark.slow
@pytest.mark.long
def test_on_two_hosts(llama, id_rows, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [llama, id_rows, tmp_path, f"127.0.0.1:{free.getsockname()[1]}"]
    program = ["-c", ON_TWO_HOSTS]
    processes.finish(
        *(processes.start(*shared, n, log=tmp_path / f"log{n}", program=program) for n in (0, 1))
    )
    stored = tpu_tune.export(tmp_path / "run", tmp_path / "stored") / "model.safetensors"
    assert (tmp_path / "same/model.safetensors").read_bytes() == stored.read_bytes()
    name = "model.layers.1.mlp.down_proj.weight"
    for folder in ("peft/base", "second/source"):
        doubled = reference.read_model(tmp_path / folder)[1][name]
        np.testing.assert_array_equal(doubled, 2 * reference.read_model(llama)[1][name])
