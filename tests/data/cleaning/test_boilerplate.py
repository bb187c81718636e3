"""Rows that share an instruction are not alike for that, and copies among them are still found."""

import random

import pytest

INSTRUCTION = " ".join(f"rule{n}" for n in range(120))
FORMS = {
    "before": lambda text: {"prompt": f"{INSTRUCTION} {text}", "response": "yes"},
    "around": lambda text: {"prompt": f"{INSTRUCTION} {text} {INSTRUCTION.upper()[::-1]}", "response": "yes"},
    "in a text": lambda text: {"text": f"{INSTRUCTION} {text} Label: yes"},
    "in the answer": lambda text: {"prompt": text, "response": INSTRUCTION},
}


def sentences(count, length, seed=0):
    dice = random.Random(seed)
    return [" ".join(f"w{dice.randrange(10**6)}" for _ in range(length)) for _ in range(count)]


def lines(events):
    return [event["line"] for event in events]


@pytest.mark.parametrize("form", FORMS)
def test_only_the_copy_goes_from_rows_that_share_an_instruction(clean, form):
    (long,) = sentences(1, 40, seed=1)
    texts = [*sentences(12, 1), *(f"how do I {text}" for text in sentences(12, 3, seed=2)), long]
    assert lines(clean([FORMS[form](text) for text in [*texts, f"{long} please"]])[1]) == [26]


@pytest.mark.parametrize(
    ("other", "removed"),
    [
        (("Did a dog bark?", "yes"), []),
        (("Is the cat awake?", "no"), []),
        (("Is the cat asleep now?", "yes"), [2]),
    ],
)
def test_two_chats_about_one_passage_differ_by_their_question_or_their_answer(clean, other, removed):
    turns = [("Is the cat asleep?", "yes"), other]
    rows = [{"prompt": f"{INSTRUCTION} {question}", "response": answer} for question, answer in turns]
    assert lines(clean(rows)[1]) == removed


def test_a_short_instruction_counts_in_short_rows(clean):
    instruction = " ".join(INSTRUCTION.split()[:13])
    assert clean([f"{instruction} {word}" for word in sentences(12, 1)])[1] == []


def test_a_copy_is_found_among_texts_that_are_made_of_stock_phrases(clean):
    dice, phrases = random.Random(0), sentences(20, 12)
    texts = [" ".join(dice.sample(phrases, 10)) for _ in range(40)]
    words = texts[0].split()
    assert lines(clean([*texts, " ".join([*words[:36], "so", *words[36:72], "and", *words[72:]])])[1]) == [41]


def test_many_copies_of_a_text_are_not_taken_for_a_template(clean):
    words = INSTRUCTION.split()
    copies = [" ".join([*words[:at], f"typo{at}", *words[at + 1 :]]) for at in range(0, 120, 6)]
    assert lines(clean(copies)[1]) == list(range(2, 21))


@pytest.mark.parametrize("held_out", [1, 12])
@pytest.mark.parametrize("form", ["before", "around", "in a text"])
def test_an_instruction_that_eval_rows_have_too_is_no_overlap(clean, form, held_out):
    secret, *others = sentences(held_out, 20, seed=1)
    held = [secret, *(f"{text.split()[0]} is not open today" for text in others)]
    texts = [*sentences(14, 4), f"{held[-1].split()[0]} is not what I asked", f"Well {secret}"]
    rows, held = ([FORMS[form](text) for text in part] for part in (texts, held))
    assert lines(clean(rows, eval_data=held, near_duplicates=False)[1]) == [16]


def test_a_question_that_has_leaked_many_times_is_not_taken_for_boilerplate(clean):
    (question,) = sentences(1, 20)
    rows = [{"prompt": f"Task {n}: {question}", "response": "yes"} for n in range(15)]
    assert clean(rows, eval_data=[{"prompt": question, "response": "yes"}])[0] == []


@pytest.mark.parametrize("count", [4, 12])
def test_a_stock_prompt_overlaps_only_under_the_same_system_message(clean, count):
    rows = [{"system": text, "prompt": INSTRUCTION, "response": "yes"} for text in sentences(count, 9)]
    assert lines(clean(rows, eval_data=rows[3:4])[1]) == [4]


@pytest.mark.parametrize("count", [3, 8])
@pytest.mark.parametrize("form", ["before", "in a text"])
def test_only_the_copy_goes_from_a_few_rows_that_share_an_instruction(clean, form, count):
    texts = [*sentences(count - 1, 5), *sentences(1, 40, seed=1)]
    assert lines(clean([FORMS[form](text) for text in [*texts, f"{texts[-1]} please"]])[1]) == [count + 1]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_few_copies_of_a_text_are_not_taken_for_a_template(clean, count):
    copies = [INSTRUCTION.replace(f"rule{20 * n + 10} ", "typo ") for n in range(count)]
    assert lines(clean(copies)[1]) == list(range(2, count + 1))


@pytest.mark.parametrize(("count", "held_out"), [(8, 3), (2, 1), (2, 3)])
def test_only_the_leak_goes_from_a_few_rows_with_the_eval_rows_instruction(clean, count, held_out):
    held = sentences(held_out, 20, seed=1)
    texts = [*sentences(count, 9), f"Well {held[0]}"]
    rows, held = ([FORMS["before"](text) for text in part] for part in (texts, held))
    assert lines(clean(rows, eval_data=held)[1]) == [count + 1]
