"""A model may have a template for chats with tools beside its default, in its config or in files."""

import json

import pytest
import transformers

from tests.support import data, models, styles
from tests.support.data import turns
from tpu_tune import UserError
from tpu_tune.checkpoints.exporters import hf_export
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.checkpoints.sources.location import Location
from tpu_tune.checkpoints.sources.peft_source import PeftAdapter
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.templates import Prompting

NAMED = {
    "default": models.CHATML_STYLE + "\n",
    "tool_use": "{% for tool in tools %}Tool {{ loop.index }}\n{% endfor %}" + styles.GEMMA + "\n",
    "rag": "Cite.\n" + models.CHATML_STYLE,
}
CHATS = [Chat(turns("Hi", "Yo")), Chat(styles.WITH_TOOLS, styles.TOOLS)]


def listed(named):
    return [{"name": name, "template": template} for name, template in named.items()]


@pytest.fixture(params=["config", "files"])
def model(request, tmp_path):
    folder = models.write_model(tmp_path / "model", models.LLAMA, template=listed(NAMED))
    if request.param == "files":
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_text())
    return folder


def exported(model, out, **prompting):
    source = open_model(str(model)).source
    ours = source.tokenizer(Prompting(**prompting))
    out.mkdir()
    hf_export.write_tokenizer(out, source, ours if prompting else None)
    return ours, transformers.AutoTokenizer.from_pretrained(out)


@pytest.mark.parametrize("prompting", [{}, {"chat": True}, {"system": "Be a pet."}], ids=str)
def test_each_chat_gets_its_template_in_training_and_in_the_export(model, tmp_path, prompting):
    ours, theirs = exported(model, tmp_path / "out", **prompting)
    original = transformers.AutoTokenizer.from_pretrained(model)
    system = [{"role": "system", "content": prompting["system"]}] if "system" in prompting else []
    for messages, tools, _ in CHATS:
        expected = original.apply_chat_template(system + messages, tools=tools)["input_ids"]
        assert data.encode_chat(ours, messages, tools=tools)[0] == expected
        assert theirs.apply_chat_template(messages, tools=tools)["input_ids"] == expected
    assert theirs.apply_chat_template(turns("Hi"), chat_template="rag", tokenize=False).startswith("Cite.")
    assert {models.END, models.TURN_END} <= set(ours.stop_ids)


def test_a_given_template_replaces_them_all(model, tmp_path):
    _, theirs = exported(model, tmp_path / "out", chat_template=styles.QWEN_3)
    assert theirs.chat_template == styles.QWEN_3


def test_templates_without_a_default_are_refused(tmp_path):
    models.write_tokenizer(tmp_path, listed({"rag": NAMED["rag"]}))
    with pytest.raises(UserError, match="templates rag, and none is named 'default'"):
        data.encode_chat(data.tokenizer_in(tmp_path), turns("Hi", "Yo"))


def test_a_name_cannot_lead_out_of_the_export(tmp_path):
    model = models.write_model(tmp_path / "model", models.LLAMA, listed(NAMED | {"../../up": "a"}))
    with pytest.raises(UserError, match="a name that a file can have"):
        exported(model, tmp_path / "out", system="Be a pet.")


def test_an_adapter_that_was_saved_with_them_uses_them(model, tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(model)
    original.save_pretrained(tmp_path / "adapter")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(model)}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    ours = data.tokenizer_in(model, chat_template=PeftAdapter(Location(str(tmp_path / "adapter"))).template())
    for messages, tools, _ in CHATS:
        expected = original.apply_chat_template(messages, tools=tools)["input_ids"]
        assert data.encode_chat(ours, messages, tools=tools)[0] == expected
