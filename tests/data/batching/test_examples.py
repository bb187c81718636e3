import hashlib
import os

import numpy as np
import pytest

from tests.support import data, models
from tests.support.data import turns
from tpu_tune import UserError
from tpu_tune.data.tokenization.encoders import TextEncoder


@pytest.fixture
def tokenizer(llama):
    return data.tokenizer_in(llama)


def test_ids_are_taken_as_they_are_without_a_tokenizer():
    rows = [{"input_ids": [5, 6, 7, 0], "labels": [-100, 9, 7, 0], "attention_mask": [1, 1, 1, 0]}]
    assert data.items(rows) == [([5, 6, 7], [-100, 9, 7])]


def test_long_text_is_split_and_every_token_is_a_target_once(tokenizer):
    (pieces,) = data.corpus(["abcdefghijklmnopq"], tokenizer).fitted(8).sources
    assert pieces.lengths.tolist() == [8, 8, 5]
    assert "".join(tokenizer.decode(pieces[n][1][1:].tolist()) for n in range(3)) == "abcdefghijklmnopq</s>"


def test_each_piece_of_a_text_has_the_start_token(tokenizer):
    (pieces,) = data.corpus(["abc", "defghijklm"], tokenizer).fitted(6).sources
    texts = [tokenizer.decode(pieces[n][0].tolist()) for n in range(len(pieces))]
    assert texts == ["<s>abc</s>", "<s>defgh", "<s>ijklm", "<s></s>"]


def test_pieces_of_ids_have_the_start_token_only_if_their_row_has():
    rows = [{"input_ids": [models.START, 5, 6, 7, 8]}, {"input_ids": [4, 5, 6, 7, 8]}]
    (pieces,) = data.corpus(rows).fitted(3).sources
    assert [pieces[n][0].tolist() for n in range(4)] == [[0, 5, 6], [0, 7, 8], [4, 5, 6], [6, 7, 8]]


def test_skipped_examples_are_counted_and_named_from_the_cache_too(tokenizer, capsys):
    rows = [
        {"messages": m} for m in (turns("hi", "yo"), turns("hi"), turns("hi", "yo") * 3, 7, turns("hi", " "))
    ]
    for _ in range(2):
        corpus = data.corpus(rows, tokenizer, skip_bad_rows=True).fitted(32)
        assert (len(corpus.sources[0]), corpus.skipped) == (1, 4)
        warnings = capsys.readouterr().err
        assert "(line 3) longer than --seq-len 32; --seq-len 75 keeps all" in warnings
        assert "(line 2; line 5) without a token to train" in warnings
        assert "1 bad row(s) skipped (line 4). The first: 'messages' must be a JSON list" in warnings
    with pytest.raises(UserError, match="Nothing is left"):
        corpus.fitted(4)


def test_the_eval_split_takes_whole_examples_or_the_end_of_a_lone_text(tokenizer):
    corpus = data.corpus([letter * 50 for letter in "abcdefghij"], tokenizer)
    kept, held = (set(part.fitted(16).sources[0].numbers) for part in corpus.split(0.2, seed=1))
    assert (len(kept), len(held), kept & held) == (8, 2, set())
    parts = data.corpus(["abcdefghijklmnopqr"], tokenizer).split(0.2, seed=1)
    assert [tokenizer.decode(part.sources[0][0][0].tolist()) for part in parts] == [
        "<s>abcdefghijklmno",
        "<s>qr</s>",
    ]


def test_the_examples_of_one_chat_stay_on_one_side_of_the_split(llama):
    template = (
        "{% for m in messages %}{{ m.content + ('</s>' if loop.last and loop.index is even else ':') }}"
    )
    tokenizer = data.tokenizer_in(llama, chat_template=template + "{% endfor %}")
    corpus = data.corpus([{"messages": turns(*letter * 6)} for letter in "abcdefghij"], tokenizer)
    kept, held = (part.sources[0] for part in corpus.split(0.3, seed=0))
    first_tokens = [{int(side[n][0][0]) for n in range(len(side))} for side in (kept, held)]
    assert (len(kept), len(held), list(map(len, first_tokens))) == (21, 9, [7, 3])


def test_the_fingerprint_that_runs_store():
    piece = (2).to_bytes(8, "little"), np.array([6, 7, 6, 7], np.int32).tobytes()
    first = (2).to_bytes(8, "little"), np.array([5, 6, 5, 6], np.int32).tobytes()
    fingerprint = data.corpus([{"input_ids": [5, 6, 7]}]).fitted(2).fingerprint()
    assert fingerprint == hashlib.sha256(b"".join(first + piece)).hexdigest()


def test_the_cache_is_keyed_by_content_tokenizer_and_settings(tmp_path, llama, gemma, monkeypatch):
    calls, real = [], TextEncoder.encode_all
    monkeypatch.setattr(TextEncoder, "encode_all", lambda *a: calls.append(1) or real(*a))
    monkeypatch.setattr("tpu_tune.data.sources.source._MIN_BYTES_TO_CACHE_DIGEST", 0)

    def is_tokenized(path, model=llama, column="a"):
        calls.clear()
        tokenizer = data.tokenizer_in(model)
        data.corpus(path, tokenizer, text_column=column)
        assert bool(calls) == ("_inner" in vars(tokenizer))
        return bool(calls)

    path = models.write_rows(tmp_path / "one.jsonl", [{"a": f"x{tmp_path}", "b": "y"}])
    assert [is_tokenized(path), is_tokenized(path)] == [True, False]
    path = path.rename(tmp_path / "moved.jsonl")
    assert not is_tokenized(path)
    assert is_tokenized(path, column="b")
    assert is_tokenized(path, gemma)
    before = path.stat()
    path.write_text(path.read_text().replace('"x', '"z'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_tokenized(path)
