import pytest

from tests.support import data, models, styles
from tests.support.data import encode_chat, trained_runs
from tpu_tune import UserError
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.tokenization.tokenizer import import_transformers

CHAT = [
    {"role": "user", "content": "Say hi"},
    {"role": "assistant", "content": "hi é"},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "bye"},
]


def tokenizer_with(folder, template):
    return data.tokenizer_in(models.write_tokenizer(folder, template))


@pytest.mark.parametrize("template", [models.GEMMA_STYLE, None], ids=["own", "plain"])
def test_one_start_token(tmp_path, template):
    tokenizer = tokenizer_with(tmp_path, template)
    texts = [ids for ids, _ in data.items(["plain", "<s>marked</s>"], tokenizer)]
    prompts = [tokenizer.encode_prompt("hi", chat) for chat in (True, False)]
    for ids in [encode_chat(tokenizer, CHAT)[0], *prompts, *texts]:
        assert ids[0] == models.START
        assert ids.count(models.START) == 1
    assert [tokenizer.decode(ids) for ids in texts] == ["<s>plain</s>", "<s>marked</s>"]


@pytest.mark.parametrize(
    "template", [models.CHATML_STYLE, models.GEMMA_STYLE, None], ids=["chatml", "gemma", "plain"]
)
@pytest.mark.parametrize("answer", ["yes", "\nwould merge with the prompt's newline"])
def test_the_inference_prompt_is_a_prefix_of_the_training_ids(tmp_path, template, answer):
    tokenizer = tokenizer_with(tmp_path, template)
    ids, labels = encode_chat(tokenizer, [CHAT[0], {"role": "assistant", "content": answer}])
    prompt = tokenizer.encode_prompt("Say hi", chat=True)
    assert ids[: len(prompt)] == prompt
    assert labels[: len(prompt) + 1] == [-100] * len(prompt) + [ids[len(prompt)]]


def test_a_whole_chat_gets_the_prompt_that_training_gives_its_last_answer(tmp_path):
    tokenizer = tokenizer_with(tmp_path, styles.LLAMA_3)
    ids, labels = encode_chat(tokenizer, styles.WITH_TOOLS, tools=styles.TOOLS)
    prompt = tokenizer.encode_chat_prompt(Chat(styles.WITH_TOOLS[:-1], styles.TOOLS))
    assert ids[: len(prompt)] == prompt
    assert trained_runs(tokenizer, labels[len(prompt) - 1 :]) == ["Bye.<end>"]


def test_a_prompt_that_would_lose_its_tools_is_refused(tmp_path):
    with pytest.raises(UserError, match="leave out this chat's tools"):
        tokenizer_with(tmp_path, models.CHATML_STYLE).encode_chat_prompt(Chat(CHAT[:1], styles.TOOLS))


def test_a_model_without_a_template_gets_the_plain_one(tmp_path):
    tokenizer = tokenizer_with(tmp_path, None)
    assert (
        tokenizer.decode(encode_chat(tokenizer, CHAT[:2])[0])
        == "<s>User:\nSay hi\n\nAssistant:\nhi é</s>\n\n"
    )
    assert tokenizer.decode(tokenizer.encode_prompt("Say hi")) == "<s>Say hi"


def test_a_template_without_an_end_token_still_teaches_stopping(tmp_path):
    tokenizer = tokenizer_with(tmp_path, models.CHATML_STYLE.replace("</s>", ""))
    found = data.items([{"messages": CHAT}], tokenizer)
    assert [trained_runs(tokenizer, labels) for _, labels in found] == [["hi é\n</s>"], ["bye\n</s>"]]


def test_a_prompt_keeps_its_ids_where_a_word_after_it_would_split_its_line_ends(tmp_path):
    models.write_tokenizer(tmp_path, styles.LLAMA_3)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"use_regex": false', '"use_regex": true'))
    tokenizer = data.tokenizer_in(tmp_path)
    assert tokenizer.encode("\n\nb")[0] != tokenizer.encode("\n\n")[0]
    ids, labels = encode_chat(tokenizer, CHAT)
    for asked in (CHAT[:1], CHAT[:3]):
        prompt = tokenizer.encode_chat_prompt(Chat(asked))
        assert ids[: len(prompt)] == prompt
        assert labels[len(prompt) - 1 : len(prompt) + 1] == [-100, ids[len(prompt)]]


@pytest.mark.parametrize("line_end", ["", "\n", "\r\n"])
def test_an_exported_template_adds_the_opening_and_changes_nothing_else(tmp_path, line_end):
    models.write_tokenizer(tmp_path, "{{ messages[0].content }} Answer: " + line_end)
    ours = data.tokenizer_in(tmp_path, answer_opening="<think></think>")
    theirs = import_transformers().AutoTokenizer.from_pretrained(tmp_path)
    exported = theirs.apply_chat_template(CHAT[:1], chat_template=ours.template, add_generation_prompt=True)
    assert exported["input_ids"] == ours.encode_prompt("Say hi")
    assert ours.decode(exported["input_ids"]) == "Say hi Answer: <think></think>"
