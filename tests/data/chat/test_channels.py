"""The formats with channels, on the shipped templates. tests/peers compares those with the originals."""

import json
import re

import pytest

from tests.support import chats, data, decoding, models
from tests.support.data import turns
from tpu_tune import UserError
from tpu_tune.api.generating import generate
from tpu_tune.data.chat import channels, templates

ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>{}"
THOUGHT = "<|channel>thought\n{}\n<channel|>"
GEMMA_CALL = '<|tool_call>call:sky{city:<|"|>Bern<|"|>}<tool_call|><|tool_response>'
CALL_TEXT = '<tool_call>\n{"name": "sky", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    """Its config lists <|end|> as an end token, and not <|call|>."""
    folder = tmp_path_factory.mktemp("harmony")
    return chats.tokenizer_with(folder, templates.shipped("harmony"), ["<|end|>"], template_date="2026-02-03")


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    return chats.tokenizer_with(tmp_path_factory.mktemp("gemma4"), templates.shipped("gemma4"))


@pytest.mark.parametrize("key", ["thinking", "reasoning", "reasoning_content"])
def test_harmony_trains_every_channel_of_each_answer(harmony, key):
    call = ' to=functions.sky<|channel|>commentary json<|message|>{"city": "Bern"}<|call|>'
    assert chats.trained_answers(harmony, chats.with_tools(key), chats.TOOLS) == [
        [ANALYSIS.format("Look.") + call, ANALYSIS.format("Clear.") + FINAL.format("Yes.<|return|>")],
        [FINAL.format("Bye.<|return|>")],
    ]
    assert harmony.decode(harmony.stop_ids) == "</s><|return|><|call|>"
    assert "Current date: 2026-02-03" in harmony.decode(harmony.encode_prompt("Hi"))


def test_gemma4_trains_its_thoughts_and_stops_for_a_tools_result(gemma4):
    assert chats.trained_answers(gemma4, chats.with_tools("thinking"), chats.TOOLS) == [
        [THOUGHT.format("Look.") + GEMMA_CALL, THOUGHT.format("Clear.") + "Yes.<turn|>"],
        ["Bye.<turn|>"],
    ]
    assert chats.trained_answers(gemma4, chats.with_tools()) == [[GEMMA_CALL, "Yes.<turn|>", "Bye.<turn|>"]]


def test_an_answer_closes_the_thought_that_its_prompt_opens(tmp_path):
    thinking = chats.tokenizer_with(tmp_path, "{% set enable_thinking = 1 %}" + templates.shipped("gemma4"))
    assert chats.trained_answers(thinking, chats.with_tools()[:5]) == [[GEMMA_CALL, "<channel|>Yes.<turn|>"]]


@pytest.mark.parametrize(
    "text", [THOUGHT.format("Hm.") + "So.", ANALYSIS.format("Hm.") + FINAL.format("So.")]
)
def test_a_reasoning_channel_in_an_answers_text_is_its_reasoning(gemma4, text):
    assert chats.trained_answers(gemma4, turns("Why?", text)) == [[THOUGHT.format("Hm.") + "So.<turn|>"]]


def test_other_channel_markers_in_an_answer_are_plain_text(gemma4):
    (source,) = data.corpus([{"messages": turns("Why?", "A <|channel> B")}], gemma4).sources
    assert gemma4.backend.token_to_id("<|channel>") not in source[0][0]
    assert "spell a special token" in source.notes[0]


def test_of_two_keys_for_reasoning_neither_is_lost(gemma4):
    question, answer = turns("Why?", "So.")
    trained = chats.trained_answers(gemma4, [question, answer | {"thinking": "Hm.", "reasoning": ""}])
    assert trained == [[THOUGHT.format("Hm.") + "So.<turn|>"]]
    with pytest.raises(UserError, match="reasoning under two keys"):
        data.encode_chat(gemma4, [question, answer | {"thinking": "Hm.", "reasoning": "Ah."}])


@pytest.mark.parametrize(
    ("prompt", "written", "shown"),
    [
        ("<|start|>assistant", FINAL.format("So."), "So."),
        ("<|start|>assistant", "<|channel|>analysis<|message|>Cut", "<think>\nCut"),
        ("<|start|>assistant", ANALYSIS.format("Hm.") + "<|channel|>fin", "<think>\nHm.\n</think>"),
        ("<|start|>assistant", " to=functions.sky<|channel|>commentary json<|message|>{}", CALL_TEXT),
        (
            "<|start|>assistant",
            "<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{}",
            CALL_TEXT,
        ),
        ("<|start|>assistant", "No channel", "No channel"),
        ("<|turn>model\n", THOUGHT.format("Hm.") + "So.", "<think>\nHm.\n</think>\n\nSo."),
        ("<|turn>model\n", "<|channel>thought\n<channel|>So.", "So."),
        ("<|channel>thought\n", "Hm.<channel|>So.", "<think>\nHm.\n</think>\n\nSo."),
        ("Assistant:\n", FINAL.format("So."), FINAL.format("So.")),
    ],
    ids=range(10),
)
def test_an_answer_is_shown_without_its_channels(prompt, written, shown):
    assert channels.without_channels(prompt, written) == shown
    tokens = re.findall(r"<[^<>]+>|.", written, re.DOTALL)
    streamed = [channels.settled(prompt, "".join(tokens[:count])) for count in range(len(tokens) + 1)]
    assert all(shown.startswith(start) for start in streamed)


def test_generate_parts_the_analysis_from_the_answer_and_scores_the_answer(tmp_path, monkeypatch, capsys):
    folder = models.write_model(tmp_path / "model", models.LLAMA | {"max_position_embeddings": 512})
    tokenizer = chats.tokenizer_with(folder, templates.shipped("harmony"))
    written = ANALYSIS.format("Hm.") + FINAL.format("So.")
    monkeypatch.setattr("tpu_tune.data.tokenization.tokenizer.Tokenizer.checked_ids", lambda _, ids: ids)
    decoding.answering(monkeypatch, tokenizer.encode(written))
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"messages": turns("Why?", "So.")}))
    (result,) = generate(model=str(folder), prompts=str(prompts))
    assert result["completion"] == "<think>\nHm.\n</think>\n\nSo."
    assert "Exact matches: 1 of 1" in capsys.readouterr().err
    assert generate(model=str(folder), prompt="<|start|>assistant", chat=False)[0]["completion"] == written
