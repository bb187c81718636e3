"""What `generate` and the scores give back in Python: details, samples, stop strings, streams and tools."""

import functools
import json
import math

import numpy as np
import pytest

import tpu_tune
from tests.support import data, decoding, reference, styles
from tests.support.data import turns
from tpu_tune import UserError
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.data.chat import channels
from tpu_tune.data.formats.dataset_format import NO_LOSS
from tpu_tune.generation.answer_text import AnswerText
from tpu_tune.generation.decoding import Sample

DRAWN = {"temperature": 1.0, "max_new_tokens": 30}


@pytest.fixture(scope="module")
def tokenizer(folder):
    return open_model(str(folder)).tokenizer()


def reference_logprobs(folder, ids, first):
    rows = reference.log_softmax(reference.logits(*reference.read_model(folder), ids))
    return rows[np.arange(first - 1, len(ids) - 1), ids[first:]]


def test_details_have_the_tokens_their_logprobs_and_the_reason(model, folder, tokenizer):
    completion, prompt = model.generate("Tea?", details=True, **DRAWN), tokenizer.encode_prompt("Tea?")
    assert (
        completion.text == model.generate("Tea?", **DRAWN) == tokenizer.decode(completion.token_ids, prompt)
    )
    assert (completion.finish_reason, len(completion.token_ids)) == ("length", 30)
    expected = reference_logprobs(folder, prompt + completion.token_ids, len(prompt))
    np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)

    stop = completion.token_ids[7]
    stopped = model.generate("Tea?", stop_token_ids=[stop], details=True, **DRAWN)
    assert (stopped.finish_reason, stopped.token_ids) == ("stop", completion.token_ids[:8])
    assert stopped.text == tokenizer.decode(completion.token_ids[:7], prompt)


def test_keras_hubs_top_k_sampler_is_a_default_for_generate(folder):
    model = tpu_tune.load(folder, simulate=1)
    generate = functools.partial(model.generate, "Tea?", stop_token_ids=None, max_new_tokens=30)
    greedy, expected = generate(), generate(temperature=1, top_k=5)
    model.compile(sampler="top_k")
    assert generate() == expected != greedy


def test_several_samples_come_as_a_list_for_each_prompt(model):
    tea, coffee = model.generate(["Tea?", "Coffee?"], n=2, **DRAWN)
    assert len({*tea, *coffee}) == 4
    assert tea[0] == model.generate("Tea?", **DRAWN)
    assert model.generate([]) == []


def test_a_stop_string_ends_the_text_before_it_and_streams_never_show_it(model):
    whole = model.generate("Tea?", details=True, **DRAWN)
    pieces = list(model.generate("Tea?", stream=True, **DRAWN))
    assert "".join(pieces) == whole.text and len(pieces) > 5
    stop = next(whole.text[at : at + 3] for at in range(9, 25) if whole.text[at : at + 3].isascii())
    stopped = model.generate("Tea?", stop=["never said", stop], details=True, **DRAWN)
    assert (stopped.text, stopped.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert stopped.token_ids == whole.token_ids[: len(stopped.logprobs)] != whole.token_ids
    assert "".join(model.generate("Tea?", stop=stop, stream=True, **DRAWN)) == stopped.text


def test_the_first_stop_string_to_be_completed_wins_however_many_tokens_arrive():
    def decode(ids, _):
        return "".join(map(chr, ids))

    sample = Sample(np.zeros(1, int), (0, 0), 9, [*b"abcdef"], [0.0] * 6)
    AnswerText(decode, decode, ["bcde", "cd"]).update(sample, 6)
    assert (sample.text, sample.token_ids) == ("ab", [*b"abcd"])
    unfinished = [
        Sample(np.zeros(1, int), (0, 0), 9, [*map(ord, text)]) for text in ("abc", "abx", "a\ufffd")
    ]
    assert list(map(AnswerText(decode, decode, ["bcd"]).settled, unfinished)) == ["a", "abx", "a"]


def test_a_stop_string_does_not_match_a_channels_header_or_a_call_that_is_still_open():
    tokens = ["<|channel|>", "commentary to=functions.f", "<|message|>", "{", "}"]

    def decoding_with(function):
        return lambda ids, _: function("<|start|>assistant", "".join(tokens[i] for i in ids))

    texts = AnswerText(*map(decoding_with, (channels.without_channels, channels.settled)), ["comm", "</tool"])
    sample = Sample(np.zeros(1, int), (0, 0), 9)
    for token in range(5):
        sample.token_ids.append(token)
        sample.finish_reason = "stop" if token == 4 else None
        texts.update(sample, 1)
    assert sample.text == '<tool_call>\n{"name": "f", "arguments": {}}\n'


def test_only_an_answer_that_the_last_position_cuts_short_gets_the_warning(model, capsys):
    list(model.generate("a" * 1019, chat=False, stream=True, stop_token_ids=None))
    assert "cut off at the model's 1,024 positions" in capsys.readouterr().err
    model.generate("a" * 1019, max_length=1024, stop_token_ids=None)
    assert "cut off" not in capsys.readouterr().err


def weather(city: str):
    """Tells the weather.

    Args:
        city: Where.
    """


def test_system_and_tools_reach_the_chats_that_have_none(model, tokenizer, monkeypatch):
    sent, own = decoding.answering(monkeypatch), {"system": "Shout.", "prompt": "Tea?", "tools": styles.TOOLS}
    model.generate(["Tea?", turns("Tea?"), own], system="Rhyme.", tools=[weather])
    place = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
    function = {
        "name": "weather",
        "description": "Tells the weather.",
        "parameters": place | {"required": ["city"]},
    }
    model.generate(
        [{"system": "Rhyme.", "prompt": "Tea?", "tools": [{"type": "function", "function": function}]}, own]
    )
    assert sent[:3] == [sent[3], sent[3], sent[4]]
    assert all(word in tokenizer.decode(sent[0]) for word in ("Rhyme.", "weather"))


def test_an_answers_likelihood_is_over_the_tokens_that_training_trains(model, folder, tokenizer):
    chat = turns("Hi", "Hello.", "Tea?", "Yes, please.")
    ((ids, labels),) = data.items([{"messages": chat}], tokenizer)
    trained = np.flatnonzero(np.array(labels) != NO_LOSS)
    first = trained[np.flatnonzero(np.diff(trained) > 1)[-1] + 1]
    expected = reference_logprobs(folder, list(ids[: trained[-1] + 1]), first).sum()
    assert model.log_likelihood(chat[:-1], "Yes, please.") == pytest.approx(expected, abs=1e-4)

    whole = tokenizer.with_start(tokenizer.encode("Tea? Yes"))
    expected = reference_logprobs(folder, whole, len(tokenizer.encode_prompt("Tea?", chat=False))).sum()
    assert model.log_likelihood(["Tea?"], " Yes", chat=False) == [pytest.approx(expected, abs=1e-4)]


def test_choices_get_their_share_of_the_likelihood(model):
    yes, no = model.log_likelihood("Tea?", ["ja", "no"])
    expected = {"ja": 1 / (1 + math.exp(no - yes)), "no": 1 / (1 + math.exp(yes - no))}
    assert model.choice_probabilities("Tea?", ["ja", "no"]) == pytest.approx(expected)
    first, second = model.choice_probabilities(["Tea?", "Rum?"], [["ja", "no"], ["a", "b", "c"]])
    assert first == pytest.approx(expected, rel=1e-3)
    assert list(second) == ["a", "b", "c"] and sum(second.values()) == pytest.approx(1)
    assert json.dumps(second)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate("a", n=2), "2 equal samples"),
        (lambda m: m.generate("a", top_k=2), "no effect on greedy"),
        (lambda m: m.generate("a", stop=[""]), "must not be empty"),
        (lambda m: m.generate(["a", "b"], stream=True), "Give one prompt"),
        (lambda m: m.generate("a", system=["a"]), "system must be a message's text"),
        (lambda m: m.generate("a", system="b", chat=False), "need the chat template"),
        (lambda m: m.generate("a", tools="weather"), "tools must be a list"),
        (lambda m: m.generate("a", tools=[{"city": "Rome"}]), "a tool without a name"),
        (lambda m: m.generate("a", tools=[lambda city: city]), "Cannot describe the tool"),
        (lambda m: m.log_likelihood(["a", "b"], ["c"]), r"2 prompt\(s\) and 1 continuations"),
        (lambda m: m.generate("a", stop_token_ids=[2**40]), "ids are below 301"),
        (lambda m: m.generate("\udcff", system="a"), "not UTF-8"),
        (lambda m: m.log_likelihood("a", "\udcff"), "not UTF-8"),
        (lambda m: m.log_likelihood("a", ""), "Give some text"),
        (lambda m: m.log_likelihood("a", "x" * 1100), "the model has 1,024 positions"),
        (lambda m: m.log_likelihood("a", "b", temperature=1), "Unknown setting 'temperature'"),
        (lambda m: m.choice_probabilities("a", "yes"), "must be a list of texts"),
        (lambda m: m.choice_probabilities("a", ["yes", "yes"]), "'yes' twice"),
        (lambda m: m.choice_probabilities("a", []), "has no choices"),
    ],
)
def test_refusals(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)
