import json

from tests.support import data


def store_of(source, tokenizer=None, **settings):
    return data.corpus(source, tokenizer, **settings).sources[0].store


def test_the_digest_of_rows_follows_their_cells_and_nothing_else(tmp_path, llama, gemma):
    def digest(name, content, model=llama, system=None, **settings):
        (tmp_path / name).write_bytes(content)
        return store_of(tmp_path / name, data.tokenizer_in(model, system=system), **settings).rows_digest

    table = "prompt,response,note\nthé,1.50,x\n"
    row = json.dumps({"note": "x", "prompt": "thé", "response": "1.50"})
    plain = digest("a.csv", table.encode())
    assert digest("b.csv", table.replace("\n", "\r\n").encode("utf-16")) == plain
    assert digest("c.jsonl", row.encode()) == plain
    assert digest("a.csv", table.encode(), gemma) == plain
    assert digest("a.csv", table.encode(), system="Be brief.") == plain
    assert digest("a.csv", table.encode(), text_column="note") == plain
    assert digest("a.csv", table.replace("1.50", "1.5").encode()) != plain

    text = b"some words " * 2000
    whole = digest("a.txt", text, prompt_column="path", response_column="text")
    assert digest("b.txt", text) == whole != digest("b.txt", text + b".")


def test_only_text_has_a_start(llama):
    tokenizer = data.tokenizer_in(llama)
    assert store_of(["abc"], tokenizer).start == [tokenizer.backend.token_to_id("<s>")]
    assert store_of([("a", "b")], tokenizer).start == []
    assert store_of([{"input_ids": [5, 6]}]).start == []
