"""Added tokens, chat markers that a model never learnt, and the embeddings and head beside adapters."""

import json
import shutil

import keras
import numpy as np
import pytest
import tokenizers
import yaml

import tpu_tune
from tests.support import models, reference, runs
from tests.support.models import TURN, TURN_END, VOCAB
from tpu_tune import UserError
from tpu_tune.api import new_tokens
from tpu_tune.api.data_loading import read_corpus
from tpu_tune.checkpoints.merging import read_merged
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.config.commands import InspectSettings
from tpu_tune.config.parsing import flag_value, parse
from tpu_tune.model.weight_table import EMBEDDINGS, HEAD, TOKEN_ROWS, weights

EMBED, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
CHATML = {"chat_template": "chatml", "add_tokens": "<yes>,<no>", "seq_len": 64}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    rows = [{"prompt": f"{n}?", "response": "<yes>" if n % 2 else "<no>"} for n in range(64)]
    return models.write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


def opened(model, data, **settings):
    given = parse(InspectSettings, {"model": model, "data": data, **settings})
    stored = new_tokens.with_new_tokens(open_model(str(model)), given)
    return stored, read_corpus(given.data, given, stored)


def table(stored, path):
    (array,) = read_merged(stored, weights(stored.merged_config)[path], "float32")
    return array if path == EMBEDDINGS else array.T


def examples(corpus):
    pairs = (corpus.sources[0][n] for n in range(len(corpus.sources[0])))
    return [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in pairs]


def changed_rows(before, after):
    return np.flatnonzero((before != after[: len(before)]).any(axis=1)).tolist()


def test_only_the_new_rows_train_and_the_export_has_them(llama, chats, tmp_path, capsys):
    run = runs.train(llama, chats, tmp_path / "run", steps=4, simulate=2, mesh="model=2", **CHATML)
    said = capsys.readouterr().err
    assert "does not know the chat template's <|im_start|>, <|im_end|>" in said
    assert "grows from 301 to 305" in said
    trained = {
        path: array.shape for path, array in runs.stored_weights(run.path).items() if "lora" not in path
    }
    assert trained == dict.fromkeys(TOKEN_ROWS.values(), (4, 48))

    out = run.export(tmp_path / "hf")
    config, tensors = reference.read_model(out)
    start, corpus = opened(llama, chats, **CHATML)
    assert config["vocab_size"] == 305
    for path, name in ((EMBEDDINGS, EMBED), (HEAD, LM_HEAD)):
        assert changed_rows(table(start, path), tensors[name]) == [301, 302, 303, 304]
    exported = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    assert exported.encode("<yes><no><|im_start|><|im_end|>").ids[1:] == [301, 302, 303, 304]
    assert 304 in json.loads((out / "generation_config.json").read_text())["eos_token_id"]

    assert examples(corpus)[1]["labels"][-3:] == [301, 304, -100]
    first, _ = reference.mean_loss(config, tensors, examples(corpus)[:8])
    held_out = models.write_rows(tmp_path / "ids.jsonl", examples(corpus)[:8])
    assert tpu_tune.evaluate(run.path, held_out, simulate=1)["loss"] == pytest.approx(first, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"simulate": 8, "mesh": "fsdp=2,model=4"}, marks=pytest.mark.long),
        pytest.param({"method": "full"}, marks=pytest.mark.long),
        pytest.param({"quantize": "int8", "dtype": "bfloat16", "ema": 0.5}, marks=pytest.mark.long),
        pytest.param({"modules_to_save": "lm_head"}, marks=pytest.mark.long),
        pytest.param({"simulate": 2, "mesh": "stage=2", "mtp_weight": 0.3}, marks=pytest.mark.long),
    ],
)
def test_a_run_resumes_and_generates_with_them(gemma, chats, tmp_path, settings):
    settings = CHATML | {"steps": 30, "checkpoint_every": 15, "learning_rate": 3e-2} | settings
    whole = runs.train(gemma, chats, tmp_path / "whole", **settings)
    assert set(whole.generate(["1?", "2?"])) <= {"<yes>", "<no>"}
    shutil.copytree(whole.path, tmp_path / "cut")
    shutil.rmtree(tmp_path / "cut/checkpoints/30")
    del settings["add_tokens"], settings["chat_template"]  # The run remembers them.
    assert runs.losses(runs.train(gemma, chats, tmp_path / "cut", **settings)) == runs.losses(whole)
    with pytest.raises(UserError, match="--add-tokens was <yes>,<no> and is now <maybe>"):
        runs.train(gemma, chats, tmp_path / "cut", add_tokens="<maybe>", **settings)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("first", "second", "is_in_memory"),
    [
        ({}, {}, True),
        ({}, {"method": "full"}, False),
        ({}, {"modules_to_save": "embed_tokens"}, False),
        ({"method": "full"}, {"modules_to_save": "lm_head"}, False),
        ({"method": "full"}, {}, True),
    ],
)
def test_a_second_run_keeps_the_tokens_of_the_first(gemma, chats, tmp_path, first, second, is_in_memory):
    one = runs.train(gemma, chats, tmp_path / "one", steps=2, **CHATML, **first)
    start = one.model if is_in_memory else one.path
    two = runs.train(start, chats, tmp_path / "two", steps=1, learning_rate=0, add_tokens="<x>", **second)
    ids = np.arange(290, 305)[None]
    expected = np.asarray(one.model(ids))
    for model in (two.path, two.export(tmp_path / "hf"), tpu_tune.grow(two.path, tmp_path / "g", experts=2)):
        logits = np.asarray(tpu_tune.load(model, simulate=1)(ids))
        assert logits.shape[-1] == 306
        np.testing.assert_allclose(logits[..., :305], expected, atol=1e-4)
    assert "<yes>" in two.report(samples=2, device="cpu").path.read_text().replace("&lt;", "<").replace(
        "&gt;", ">"
    )


def test_new_rows_start_from_their_pieces_and_take_spare_rows(tmp_path, chats):
    roomy = models.LLAMA | {"vocab_size": VOCAB + 3}
    model, tensors = models.write_model(tmp_path / "m", roomy), models.random_tensors(roomy)
    stored, _ = opened(model, chats, add_tokens=["<yes>", "unused7"])
    old = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    assert stored.model_config.vocab == VOCAB + 3
    assert stored.model_config.trainable_tokens == (old.token_to_id("unused7"), VOCAB)
    for path, name in ((EMBEDDINGS, EMBED), (HEAD, LM_HEAD)):
        assert changed_rows(tensors[name], table(stored, path)) == [VOCAB]
        pieces = tensors[name][old.encode("<yes>", add_special_tokens=False).ids]
        np.testing.assert_allclose(table(stored, path)[VOCAB], pieces.mean(axis=0), atol=1e-7)


def test_a_reserved_token_can_be_taken_into_use(llama, tmp_path):
    data = models.write_rows(tmp_path / "d.jsonl", [{"prompt": "Hi", "response": "a<end>b"}])
    assert TURN_END not in examples(opened(llama, data)[1])[0]["labels"]
    assert TURN_END in examples(opened(llama, data, add_tokens="<end>")[1])[0]["labels"]


@pytest.mark.parametrize(
    ("own", "settings", "trained"),
    [
        (None, {"chat_template": "chatml"}, (301, 302)),
        (None, {"chat_template": "chatml", "train_markers": False}, ()),
        (None, {"chat_template": "mistral"}, ()),  # [INST] is plain text.
        (None, {"chat_template": models.GEMMA_STYLE}, (TURN, TURN_END)),
        (models.CHATML_STYLE, {"chat_template": models.GEMMA_STYLE}, (TURN_END,)),
        # As in Zephyr, the model has learnt its markers as plain text.
        (models.CHATML_STYLE.replace("<turn>", "<|im_start|>"), {}, ()),
        (models.CHATML_STYLE.replace("<turn>", "<|im_start|>"), {"chat_template": "chatml"}, (301,)),
    ],
)
def test_which_markers_a_model_does_not_know(tmp_path, chats, own, settings, trained):
    model = models.write_model(tmp_path / "m", models.LLAMA, template=own)
    if "{" in settings.get("chat_template", ""):
        (tmp_path / "t.jinja").write_text(settings["chat_template"])
        settings = {"chat_template": tmp_path / "t.jinja"}
    assert opened(model, chats, **settings)[0].model_config.trainable_tokens == trained


def base_model(folder, name, token, like=None):
    """With a chat template of its own, and one row that has vanished or is that of the token `like`."""
    config = models.LLAMA | {"vocab_size": VOCAB + 3}
    tensors = models.random_tensors(config)
    tensors[name][token] = 1e-20 if like is None else 1.001 * tensors[name][like]
    return models.write_model(folder, config, template=models.GEMMA_STYLE, tensors=tensors)


@pytest.mark.parametrize(
    ("row", "untrained"),
    [
        ((EMBED, TURN), (TURN,)),
        ((EMBED, TURN_END, VOCAB + 1), (TURN_END,)),
        ((LM_HEAD, TURN_END, VOCAB + 1), (TURN, TURN_END)),
        ((LM_HEAD, TURN, VOCAB + 1), ()),  # No model learns to predict that one.
        ((EMBED, 50), ()),
    ],
)
def test_the_weights_tell_which_of_its_own_markers_are_untrained(tmp_path, chats, row, untrained):
    stored, corpus = opened(base_model(tmp_path / "m", *row), chats)
    doubtful = new_tokens.markers.in_vocabulary(stored.tokenizer())
    trained = new_tokens.with_untrained_markers(stored, doubtful, corpus, train=True)
    assert trained.model_config.trainable_tokens == untrained
    assert changed_rows(table(stored, EMBEDDINGS), table(trained, EMBEDDINGS)) == list(untrained)


@pytest.mark.slow
def test_a_run_trains_them_unless_it_began_without(tmp_path, chats, capsys):
    model = base_model(tmp_path / "m", EMBED, TURN)
    run = runs.train(model, chats, tmp_path / "run", steps=1, seq_len=64)
    assert "never learnt the chat template's <turn>" in capsys.readouterr().err
    assert runs.stored_weights(run.path)[TOKEN_ROWS[EMBEDDINGS]].shape == (1, 48)

    old = runs.train(
        model, chats, tmp_path / "old", steps=1, train_markers=False, chat_template="chatml", seq_len=128
    )
    config = yaml.safe_load((old.path / "config.yaml").read_text())
    del config["train_markers"], config["record"]["added_tokens"], config["record"]["token_tables"]
    (old.path / "config.yaml").write_text(yaml.safe_dump(config))  # As release 0.1 wrote it.
    facts = json.loads((file := old.path / "checkpoints/1/facts/metadata").read_text())
    del facts["settings"]["train_markers"]
    file.write_text(json.dumps(facts))
    resumed = runs.train(model, chats, old.path, steps=2, chat_template="chatml", seq_len=128)
    assert all("lora" in path for path in runs.stored_weights(resumed.path))


@pytest.mark.parametrize(
    ("modules", "is_tied", "changed"),
    [
        pytest.param("embed_tokens,lm_head", True, {EMBED}, marks=[pytest.mark.slow, pytest.mark.long]),
        pytest.param("lm_head", False, {LM_HEAD}, marks=[pytest.mark.slow, pytest.mark.long]),
        pytest.param("embed_tokens", False, {EMBED}, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_saved_modules_of_a_tied_model(gemma, id_rows, tmp_path, modules, is_tied, changed):
    run = runs.train(gemma, id_rows, tmp_path / "run", steps=2, modules_to_save=modules)
    config, tensors = reference.read_model(run.export(tmp_path / "hf"))
    pretrained = reference.read_model(gemma)[1][EMBED]
    assert config["tie_word_embeddings"] == is_tied == (LM_HEAD not in tensors)
    assert {
        name for name in {EMBED, LM_HEAD} & set(tensors) if changed_rows(pretrained, tensors[name])
    } == changed
    ids = np.arange(4, 20)
    np.testing.assert_allclose(run.model(ids[None])[0], reference.logits(config, tensors, ids), atol=1e-4)


@pytest.mark.slow
def test_fit_trains_them_too(tmp_path, chats):
    base = base_model(tmp_path / "m", EMBED, TURN)
    model = tpu_tune.load(base, simulate=1)
    model.backbone.enable_lora(2)
    model.compile(optimizer=keras.optimizers.Adam(1e-2))
    model.fit(chats, batch_size=8, seq_len=64, epochs=0, verbose=0)
    start = {path: np.array(model.snapshot()[2][path]) for path in TOKEN_ROWS.values()}
    model.fit(chats, batch_size=8, seq_len=64, steps_per_epoch=2, verbose=0)
    assert all(np.abs(model.snapshot()[2][path] - rows).max() > 1e-3 for path, rows in start.items())
    config, tensors = reference.read_model(tpu_tune.export(model, tmp_path / "hf"))
    for name in (EMBED, LM_HEAD):
        assert changed_rows(reference.read_model(base)[1][name], tensors[name]) == [TURN]
    ids = np.arange(8)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert [v.path for v in loaded.trainable_variables] == [v.path for v in model.trainable_variables]
    for ours, saved in zip(model.optimizer.variables, loaded.optimizer.variables, strict=True):
        np.testing.assert_array_equal(saved, ours)
    np.testing.assert_allclose(loaded(ids[None])[0], reference.logits(config, tensors, ids), atol=1e-4)


def test_fit_makes_their_rows_trainable_beside_the_users_choice_of_layers(tmp_path, chats):
    base = base_model(tmp_path / "m", EMBED, TURN)
    model, other = (tpu_tune.load(base, simulate=1) for _ in range(2))
    for each in (model, other):
        each.backbone.enable_lora(2)
    model.backbone.layer_norm.trainable = True
    before = {variable.path for variable in model.trainable_variables}
    model.fit(chats, batch_size=8, seq_len=64, epochs=0, verbose=0)
    assert "final_normalization/scale" in before
    assert {variable.path for variable in model.trainable_variables} == before | {*TOKEN_ROWS.values()}
    model.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="with epochs=0 first"):
        other.load_weights(tmp_path / "m.weights.h5")
    other.backbone.layer_norm.trainable = True
    other.fit(chats, batch_size=8, seq_len=64, epochs=0, verbose=0)
    other.load_weights(tmp_path / "m.weights.h5")


@pytest.mark.slow
def test_a_callback_exports_the_trained_rows_and_a_keras_file_its_saved_head(llama, chats, tmp_path):
    class Exporting(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            tpu_tune.export(self.model, tmp_path / "early")
            self.model.save(tmp_path / "m.keras")

    settings = CHATML | {"steps": 2, "modules_to_save": "lm_head", "callbacks": [Exporting()]}
    run = runs.train(llama, chats, tmp_path / "run", **settings)
    expected = reference.read_model(run.export(tmp_path / "hf"))[1]
    adapter = tpu_tune.export(tpu_tune.load(tmp_path / "m.keras", simulate=1), tmp_path / "a", format="peft")
    for path, name in ((EMBEDDINGS, EMBED), (HEAD, LM_HEAD)):
        np.testing.assert_array_equal(reference.read_model(tmp_path / "early")[1][name], expected[name])
        np.testing.assert_array_equal(table(open_model(str(adapter)), path), expected[name])


def test_inspect_and_plan_know_them(llama, chats):
    inspection = tpu_tune.inspect_data(llama, chats, **CHATML)
    assert inspection.target_tokens == 2 * 64
    assert [part["text"] for part in inspection.samples[0]["parts"] if part["trained"]] == ["<no><|im_end|>"]

    def optimizer_bytes(**settings):
        fixed = {"seq_len": 1024, "batch_size": 8, "microbatch_size": 8, "mesh": "fsdp=8", "compile": False}
        plan = tpu_tune.plan(model="llama3.1_8b", tpu="v5e-8", **fixed, **settings)
        return plan.to_dict()["candidates"][0]["optimizer_gib"] * 2**30

    per_value, plain = 12 / 8, optimizer_bytes()
    assert optimizer_bytes(modules_to_save="lm_head") - plain == pytest.approx(128_256 * 4096 * per_value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"add_tokens": "a,,b"}, "An item is empty"),
        ({"add_tokens": ["<a>", "<a>"]}, "'<a>' twice"),
        ({"add_tokens": "['<a>', '<b>']"}, "must be a list, such as"),
        ({"add_tokens": "</s>"}, "starts or ends texts"),
        ({"add_tokens": "café"}, "cannot hold 'café' as one token"),
        ({"modules_to_save": "lm_haed"}, "Did you mean 'lm_head'"),
        ({"modules_to_save": "lm_head", "method": "full"}, "no effect with --method full"),
        ({"lora_targets": "q_proj,embed_tokens"}, "--modules-to-save embed_tokens"),
    ],
)
def test_mistakes(llama, chats, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        runs.train(llama, chats, tmp_path / "run", **settings)


@pytest.mark.parametrize("tokens", [["[A]", "<b>"], ["a, b", " c"], ['["']])
def test_any_token_survives_a_command_line(tokens):
    def parsed(value):
        return parse(InspectSettings, {"model": "m", "data": "d", "add_tokens": value}).add_tokens

    assert list(parsed(flag_value(parsed(tokens)))) == tokens
