"""Ollama reads only the older places of the chat template and the rotary base."""

import json

import pytest

from tests.support import models
from tpu_tune import UserError
from tpu_tune.checkpoints.exporters import hf_export
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.data.chat import templates
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.tokenization.tokenizer import import_transformers

BAND = {
    "factor": 8.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def read(file):
    return json.loads(file.read_text())


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, {"rope_type": "llama3", **BAND}])
def test_the_rotary_base_is_in_rope_theta_too(tmp_path, scaling):
    config = {name: value for name, value in models.LLAMA.items() if name != "rope_theta"}
    config["rope_parameters"] = scaling | {"rope_theta": 500.0}
    source = open_model(str(models.write_model(tmp_path / "model", config))).source
    (out := tmp_path / "out").mkdir()
    hf_export.write_model(out, source, source.as_hf(), source.model_config, source.read, "float32")
    written = read(out / "config.json")
    assert written["rope_theta"] == 500
    assert written.get("rope_scaling", {"rope_type": "default"}) == scaling
    assert written.items() >= config.items()
    assert open_model(str(out)).model_config == source.model_config
    loaded = import_transformers().AutoConfig.from_pretrained(out)
    assert loaded.rope_parameters == config["rope_parameters"]


def test_two_spellings_that_disagree_are_refused(tmp_path):
    linear = {"rope_type": "linear", "factor": 2.0}
    config = models.LLAMA | {"rope_scaling": linear, "rope_parameters": linear | {"factor": 4.0}}
    with pytest.raises(UserError, match="Keep one spelling"):
        open_model(str(models.write_config(tmp_path, config)))


@pytest.mark.parametrize("origin", ["its own file", "training"])
def test_the_chat_template_is_in_the_tokenizers_config_too(tmp_path, origin):
    """Either way, it takes the place of the one that the source's config has."""
    model = models.write_model(tmp_path / "model", models.LLAMA, template=models.CHATML_STYLE)
    if origin == "its own file":
        (model / templates.FILE).write_text(models.GEMMA_STYLE)
    source = open_model(str(model)).source
    chat = source.tokenizer(Prompting(chat_template=models.GEMMA_STYLE)) if origin == "training" else None
    (out := tmp_path / "out").mkdir()
    hf_export.write_tokenizer(out, source, chat)
    expected = read(model / "tokenizer_config.json") | {"chat_template": models.GEMMA_STYLE}
    assert read(out / "tokenizer_config.json") == expected
    assert import_transformers().AutoTokenizer.from_pretrained(out).chat_template == models.GEMMA_STYLE
