"""The Kaggle path, through kagglehub itself."""

import errno
import json

import kagglehub
import numpy as np
import pytest

import tpu_tune
from tests.support import kaggle, models, presets, runs
from tpu_tune import UserError
from tpu_tune.cli.main import main
from tpu_tune.train.stored import open_model

HANDLE = "kaggle://keras/gemma/keras/gemma_instruct_2b_en"
IDS = np.arange(4, 24)[None]


@pytest.fixture(scope="module")
def preset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preset")
    return folder, presets.logits(presets.save(folder, "gemma", max_shard_size=2e-4), IDS)


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    for name in ("KAGGLE_USERNAME", "KAGGLE_KEY", "KAGGLE_API_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("KAGGLEHUB_CACHE", "KAGGLE_CONFIG_DIR", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "kaggle"))


def test_a_presets_name_trains_and_then_needs_no_network(preset, tmp_path, capsys):
    data = models.write_rows(tmp_path / "a.jsonl", [{"prompt": "Who?", "response": "The fox."}])
    with kaggle.serving(preset[0]) as server:
        run = runs.train("gemma_instruct_2b_en", data, tmp_path / "run", steps=1)
    assert {(r["ownerSlug"], r["instanceSlug"], r["versionNumber"]) for r in server.requests} == {
        ("keras", "gemma_instruct_2b_en", 3)
    }
    np.testing.assert_allclose(tpu_tune.load(f"{HANDLE}/3", simulate=1)(IDS), preset[1], atol=1e-4)
    adapter = json.loads((run.export(tmp_path / "peft", format="peft") / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "google/gemma-2b-it"
    assert "Kaggle cannot be reached" in capsys.readouterr().err


def test_a_handle_is_pinned_and_planning_fetches_only_its_config(preset, capsys):
    with kaggle.serving(preset[0], version=7) as server:
        assert open_model(HANDLE).source.name == f"{HANDLE}/7"
        assert main(["layout", "--model", "kaggle://me/mine/keras/mine", "--mesh", "fsdp=2", "--json"]) == 0
    assert {request.get("path") for request in server.requests} == {None, "config.json"}
    assert json.loads(capsys.readouterr().out)["mesh"]["fsdp"] == 2


def test_instruction_presets_chat_and_base_presets_do_not(preset):
    with kaggle.serving(preset[0]):
        tuned, base = (open_model(name).tokenizer() for name in (HANDLE, HANDLE.replace("instruct_", "")))
    assert (
        tuned.decode(tuned.encode_prompt("Hi"))
        == "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
    )
    assert tuned.decode(tuned.stop_ids) == "<eos><end_of_turn>"
    assert base.decode(base.encode_prompt("Hi")) == "<bos>Hi"
    assert base.decode(base.encode_prompt("Hi", chat=True)) == "<bos>User:\nHi\n\nAssistant:\n"


@pytest.mark.parametrize(
    ("status", "logged_in", "message"),
    [
        (403, False, "needs your Kaggle credentials.*KAGGLE_USERNAME"),
        (403, True, "gated.*https://www.kaggle.com/models/keras/gemma"),
        (401, True, "refused your credentials"),
        (404, True, "Kaggle has no model"),
        (503, True, "answered 503"),
    ],
)
def test_refusals_give_the_next_step(preset, monkeypatch, status, logged_in, message):
    if logged_in:
        monkeypatch.setenv("KAGGLE_USERNAME", "me")
        monkeypatch.setenv("KAGGLE_KEY", "a-secret")
    with kaggle.serving(preset[0]) as server, pytest.raises(UserError, match=message) as caught:
        server.status = status
        open_model(f"{HANDLE}/3")
    assert "a-secret" not in str(caught.value)


def test_no_network_and_a_full_disk(preset, monkeypatch):
    with pytest.raises(UserError, match=r"Kaggle cannot be reached.*turn Internet on"):
        open_model(HANDLE)
    with kaggle.serving(preset[0]):
        open_model(HANDLE)
    with pytest.raises(UserError, match="not whole in the download cache"):
        tpu_tune.load(f"{HANDLE}/3", simulate=1)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(kagglehub.clients, "_download_file", full)
    with kaggle.serving(preset[0]), pytest.raises(UserError, match=r"Free some space.*KAGGLEHUB_CACHE"):
        tpu_tune.load(HANDLE, simulate=1)


def test_names_that_are_no_preset():
    with pytest.raises(UserError, match="Did you mean 'gemma_7b_en'"):
        open_model("gemma_7ben")
    with pytest.raises(UserError, match="is no Kaggle handle"):
        open_model("kaggle://keras/../../x")
