import itertools

import pytest
import transformers

from tests.support import models
from tpu_tune import UserError
from tpu_tune.data.tokenizer import Tokenizer

CHAT = [
    {"role": "user", "content": "Say hi"},
    {"role": "assistant", "content": "hi é"},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "bye"},
]


def tokenizer_with(folder, template):
    return Tokenizer(models.write_tokenizer(folder, template), [], models.VOCAB)


def trained_runs(tokenizer, labels):
    runs = itertools.groupby(labels, lambda label: label != -100)
    return [tokenizer.decode(list(ids)) for trained, ids in runs if trained]


@pytest.mark.parametrize(
    ("template", "end"),
    [(models.CHATML_STYLE, "</s>"), (models.GEMMA_STYLE, "<end>")],
    ids=["chatml", "gemma"],
)
def test_only_answers_and_their_end_tokens_are_trained(tmp_path, template, end):
    tokenizer = tokenizer_with(tmp_path, template)
    ids, labels = tokenizer.encode_chat(CHAT)
    assert ids == transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT)["input_ids"]
    assert trained_runs(tokenizer, labels) == [f"hi é{end}", f"bye{end}"]
    assert models.SPECIAL.index(end) in tokenizer.stop_ids


@pytest.mark.parametrize("template", [models.GEMMA_STYLE, None], ids=["own", "plain"])
def test_one_start_token(tmp_path, template):
    tokenizer = tokenizer_with(tmp_path, template)
    texts = tokenizer.encode_texts(["plain", "<s>marked</s>"])
    prompts = [tokenizer.encode_prompt("hi", chat) for chat in (True, False)]
    for ids in [tokenizer.encode_chat(CHAT)[0], *prompts, *texts]:
        assert ids[0] == models.START
        assert ids.count(models.START) == 1
    assert [tokenizer.decode(ids) for ids in texts] == ["<s>plain</s>", "<s>marked</s>"]


@pytest.mark.parametrize(
    "template", [models.CHATML_STYLE, models.GEMMA_STYLE, None], ids=["chatml", "gemma", "plain"]
)
@pytest.mark.parametrize("answer", ["yes", "\nwould merge with the prompt's newline"])
def test_the_inference_prompt_is_a_prefix_of_the_training_ids(tmp_path, template, answer):
    tokenizer = tokenizer_with(tmp_path, template)
    ids, labels = tokenizer.encode_chat([CHAT[0], {"role": "assistant", "content": answer}])
    prompt = tokenizer.encode_prompt("Say hi", chat=True)
    assert ids[: len(prompt)] == prompt
    assert labels[: len(prompt) + 1] == [-100] * len(prompt) + [ids[len(prompt)]]


def test_a_model_without_a_template_gets_the_plain_one(tmp_path):
    tokenizer = tokenizer_with(tmp_path, None)
    assert (
        tokenizer.decode(tokenizer.encode_chat(CHAT[:2])[0]) == "<s>User:\nSay hi\n\nAssistant:\nhi é</s>\n\n"
    )
    assert tokenizer.decode(tokenizer.encode_prompt("Say hi")) == "<s>Say hi"


def test_a_template_without_an_end_token_still_teaches_stopping(tmp_path):
    tokenizer = tokenizer_with(tmp_path, models.CHATML_STYLE.replace("</s>", ""))
    assert trained_runs(tokenizer, tokenizer.encode_chat(CHAT)[1])[-1] == "bye\n</s>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1]['content'] }}</s>", "changes earlier turns"),
        ("{{ raise_exception('No system role') }}", "refuses this chat: No system role"),
        ("{{ messages.__class__.__base__.__subclasses__() }}", "unsafe"),
    ],
)
def test_templates_that_cannot_be_used_say_so(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        tokenizer_with(tmp_path, template).encode_chat(CHAT)
