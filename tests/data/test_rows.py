import pytest

from tpu_tune import UserError
from tpu_tune.data.rows import read_prompts, read_rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_csv_cells_are_text(tmp_path, encoding, delimiter):
    text = 'Prompt |response\r\nNA|007\r\n\r\n"two\r\nlines"|null\r\né|\r\n'.replace("|", delimiter)
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert [
        (row.line, row.text("prompt"), row.text("response")) for row in read_rows(tmp_path / "a.csv")
    ] == [
        (2, "NA", "007"),
        (4, "two\nlines", "null"),
        (6, "é", ""),
    ]


def test_json_lines_split_only_at_line_ends(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a\u2028b"}\n\n{"text": "c"}', encoding="utf-8")
    assert [(row.line, row.text("text")) for row in read_rows(tmp_path / "a.jsonl")] == [
        (1, "a\u2028b"),
        (3, "c"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: bad JSON"),
        ("a.jsonl", b"[1]\n", "line 1: this is a list"),
        ("a.jsonl", b"[" * 100_000, "line 1: bad JSON"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', "line 2: bad CSV"),
        ("a.csv", b"a,A\n1,2\n", "same name"),
        ("a.csv", b"a\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.xlsx", b"", "JSON Lines"),
    ],
    ids=range(9),
)
def test_bad_files_are_named_by_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_rows(tmp_path / name)


def test_prompts_come_from_lines_or_a_column(tmp_path):
    (tmp_path / "p.txt").write_text("one \n\ntwo\n")
    (tmp_path / "p.csv").write_text("question,answer\nthree,3\n")
    assert read_prompts(tmp_path / "p.txt", None) == ["one ", "two"]
    assert read_prompts(tmp_path / "p.csv", "question") == ["three"]
    with pytest.raises(UserError, match="--prompt-column"):
        read_prompts(tmp_path / "p.csv", None)


@pytest.mark.parametrize(
    "text", ['prompt, response\nhi, "a, b"\n', "sep=|\r\nprompt|response\r\nhi|a, b\r\n"]
)
def test_padded_cells_and_a_declared_delimiter(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert [row.cells for row in read_rows(tmp_path / "a.csv")] == [{"prompt": "hi", "response": "a, b"}]


def test_a_quote_that_joins_rows_of_a_tsv_is_reported(tmp_path, capsys):
    (tmp_path / "a.tsv").write_text('a\tb\n1\t"x\n2\ty\n3\tz"\n')
    read_rows(tmp_path / "a.tsv")
    assert "join lines 2 to 4" in capsys.readouterr().err
