"""Files that do not store the head as their config says. tests/peers has the same against transformers."""

import numpy as np
import pytest

import tpu_tune
from tests.support import hub, models, reference, runs
from tpu_tune import UserError
from tpu_tune.checkpoints.formats import mapped_tensors
from tpu_tune.checkpoints.opening import open_model

TIED = models.LLAMA | {"tie_word_embeddings": True}
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_back(model, output):
    """The config and tensors as tpu-tune understood them. The second copy of the layers does no harm here."""
    return reference.read_model(tpu_tune.grow(model, output, drop_layers=0))


def test_a_head_that_differs_in_one_late_value_is_untied(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_tensors, "_COMPARED_ROWS", 100)
    tensors = models.random_tensors(TIED)
    tensors[HEAD] = tensors[EMBEDDINGS].copy()
    tensors[HEAD][-1, -1] += 1
    config, written = read_back(models.write_model(tmp_path / "a", TIED, tensors=tensors), tmp_path / "b")
    assert config["tie_word_embeddings"] is False
    for name in (EMBEDDINGS, HEAD):
        np.testing.assert_array_equal(written[name], tensors[name])


@pytest.mark.parametrize("names", [[HEAD], [EMBEDDINGS, HEAD]], ids=str)
def test_one_table_under_either_name_stays_tied(tmp_path, names):
    tensors = models.random_tensors(TIED)
    table = tensors.pop(EMBEDDINGS)
    model = models.write_model(tmp_path / "a", TIED, tensors=tensors | dict.fromkeys(names, table))
    config, written = read_back(model, tmp_path / "b")
    assert config["tie_word_embeddings"] is True
    assert HEAD not in written
    np.testing.assert_array_equal(written[EMBEDDINGS], table)


def test_an_untied_config_without_a_head_names_the_field(tmp_path):
    model = models.write_model(tmp_path, models.LLAMA, tensors=models.random_tensors(TIED))
    with pytest.raises(UserError, match="set tie_word_embeddings to true"):
        tpu_tune.load(model)


def test_a_head_that_shows_only_in_the_download_is_never_dropped(tmp_path):
    model = models.write_model(tmp_path / "a", TIED, tensors=models.random_tensors(models.LLAMA))
    with hub.serving(model, tmp_path / "cache") as server:
        source = open_model("someone/model").source
        assert server.sent == [("config.json", 0)]
        with pytest.raises(UserError, match="Run the same command again"):
            assert source.tensors
        assert HEAD in read_back("someone/model", tmp_path / "b")[1]


@pytest.mark.slow
def test_a_full_run_keeps_its_own_head_where_the_bases_weights_are_not_at_hand(id_rows, tmp_path):
    base = models.write_model(tmp_path / "a", TIED, tensors=models.random_tensors(models.LLAMA))
    run = runs.train(base, id_rows, tmp_path / "run", steps=1, method="full")
    (base / "model.safetensors").unlink()
    assert not open_model(str(run.path)).model_config.tied_head
