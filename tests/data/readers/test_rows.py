import csv
import gzip
import io
import json

import pytest

from tests.support import data
from tpu_tune import UserError
from tpu_tune.config.settings import ReadSettings
from tpu_tune.data.chat import prompts
from tpu_tune.data.formats.prompt_template import templated_prompt
from tpu_tune.data.readers.data_file import ROW_LIMIT
from tpu_tune.data.readers.rows import BadRow
from tpu_tune.data.sources.source import open_data, read_options


def read(path, content, **settings):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    given = ReadSettings(**settings)
    return list(open_data(str(path), settings=given).rows(read_options(given)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_csv_cells_are_text(tmp_path, encoding, delimiter):
    text = 'Prompt |response\r\nNA|007\r\n\r\n"two\r\nlines"|null\r\né|\r\n'.replace("|", delimiter)
    rows = read(
        tmp_path / "a.csv", text.encode(encoding), encoding="cp1252" if encoding == "cp1252" else None
    )
    assert [(row.line, row.text("prompt"), row.text("response")) for row in rows] == [
        (2, "NA", "007"),
        (4, "two\nlines", "null"),
        (6, "é", ""),
    ]


@pytest.mark.parametrize(
    "text",
    [
        'prompt, response\nhi, "a, b"\n',
        "sep=|\r\nprompt|response\r\nhi|a, b\r\n",
        "Questions, 2026\n\nprompt;response\nhi;a, b\n",
        'Report,\nprompt,response\nhi,"a, b"\n',
    ],
)
def test_what_may_stand_around_a_header(tmp_path, text):
    assert [row.cells for row in read(tmp_path / "a.csv", text)] == [{"prompt": "hi", "response": "a, b"}]


def test_a_row_is_not_taken_for_the_header(tmp_path):
    assert len(read(tmp_path / "a.csv", "kind,body\nimage,a\ntext,b\nimage,c\n")) == 3


@pytest.mark.parametrize(
    ("form", "lines"),
    [
        (lambda rows: "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows), [1, 3, 5]),
        (json.dumps, [1, 1, 1]),
        (lambda rows: json.dumps(rows, indent=1), [2, 5, 8]),
        (lambda rows: "".join(json.dumps(row, indent=1) + "\n" for row in rows), [1, 4, 7]),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.JSONL.gz"])
def test_each_form_of_json(tmp_path, form, lines, name):
    rows = [{"text": "a\u2028b"}, {"text": "é\\" * 200_000}, {"text": "]"}]
    content = form(rows).encode()
    found = read(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content)
    assert ([row.cells for row in found], [row.line for row in found]) == (rows, lines)


DEEP = b'{"text": ' + b"[" * 64 + b"]" * 64 + b"}"
BAD = [
    ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: bad JSON"),
    ("a.jsonl", b"[1]\n", "line 1: this is a list"),
    ("a.jsonl", b"[" * 100_000, "line 1: .*limit of 64 levels"),
    ("a.jsonl", DEEP, "line 1: .*limit of 64 levels"),
    ("a.json", b"[" + DEEP + b"]", "line 1: .*limit of 64 levels"),
    ("a.jsonl", b'{"text": "a", "text": "b"}', "'text' appears twice"),
    ("a.jsonl", b"\n", "has no rows"),
    ("a.jsonl", '{"text": "a"}'.encode("utf-16-le"), "--encoding utf-16-le"),
    ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .*cut short"),
    ("a.json", b'[{"text": "a"},\n\n{text: "b"}]', "line 3: bad JSON"),
    ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: more follows"),
    ("a.csv", b"text,b\n1,2\n1,2,3\n", "line 3: 3 cells under a header of 2"),
    ("a.csv", b'text,b\n1,"2\n3,4\n', "line 2: bad CSV"),
    ("a.csv", b"prompt,response,\nq,Well, it depends\n", "line 2: 3 cells under a header of 2"),
    ("a.csv", b"a,A\n1,2\n", "same name"),
    ("a.csv", b"", "has no rows"),
    ("a.csv", b"text\ncaf\xe9\n", "line 2: this is not UTF-8.*--encoding cp1252"),
    ("a.txt", b"one\ntwo\ncaf\xe9\n", "line 3: this is not UTF-8"),
    ("a.csv.gz", gzip.compress(b"text\n" + b"a\n" * 99)[:-9], "damaged gzip"),
    ("a.parquet", b"PAR1", "not a whole Parquet file"),
    ("a.xlsx", b"", "not a whole Excel workbook"),
    ("a.ods", b"", "Save another spreadsheet as .xlsx"),
    ("a.tsv", b'a\ttext\n1\t"x\n2\ty\n3\tz"\n', "line 2: a double quote there joins lines 2 to 4"),
    ("a.tsv", b'text\tb\tc\n"x\t1\t2\n\n5 ft 2"\t3\t4\n', "line 2: a double quote there joins lines 2 to 4"),
    ("a.txt", b'{"text": "a"}\n{"text": \n', "line 2: bad JSON"),
    *(
        (name, '{"text": "thé"}\n'.encode("cp1252"), "this is not UTF-8.*--encoding cp1252 ")
        for name in ("a.jsonl", "a.json", "a.csv", "a.txt", "a.py")
    ),
    ("a.csv", b"question,answer\na,b\nAnswer,Question\nc,d\n", "line 3: .*names in another order"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=range(len(BAD)))
def test_bad_files_are_named_by_line(tmp_path, llama, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        data.corpus(tmp_path / name, data.tokenizer_in(llama))


@pytest.mark.parametrize("encoding", [None, "utf-8", "UTF8"])
@pytest.mark.parametrize(("name", "content"), [("a.txt", "thé"), ("a.json", '[{"text": "thé"}]')])
def test_a_byte_order_mark_is_not_text(tmp_path, name, content, encoding):
    (row,) = read(tmp_path / name, content.encode("utf-8-sig"), encoding=encoding)
    assert row.text("text") == "thé"


def test_excels_unicode_text_is_a_table_whatever_its_columns(tmp_path):
    (row,) = read(tmp_path / "a.txt", "Frage\tAntwort\r\nWo?\tHier.\r\n".encode("utf-16"))
    assert row.cells == {"Frage": "Wo?", "Antwort": "Hier."}


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("utf-16", "a.csv: this is not utf-16 text, and --encoding applies to every file"),
        ("klingon", "no text encoding 'klingon'"),
        ("base64", "no text encoding 'base64'"),
    ],
)
def test_a_wrong_encoding_is_named(tmp_path, encoding, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.csv", "text\nab\n", encoding=encoding)


def test_an_encoding_gives_the_tokens_of_utf8_and_leaves_python_data_alone(tmp_path, llama):
    (tmp_path / "a.csv").write_text("text\nthé\n", encoding="cp1252")
    mixed = data.corpus([tmp_path / "a.csv", ["thé"]], data.tokenizer_in(llama), encoding="cp1252")
    plain = data.corpus(["thé"], data.tokenizer_in(llama))
    assert [source.fingerprint() for source in mixed.sources] == [plain.fingerprint()] * 2


def test_a_json_array_keeps_the_spelling_of_its_numbers(tmp_path):
    rows = read(tmp_path / "a.json", '[{"text": 1e5}, {"text": 0.0000001, "score": NaN}]')
    assert [row.text("text") for row in rows] == ["1e5", "0.0000001"]


def test_a_row_over_the_size_limit(tmp_path):
    huge = json.dumps({"text": "a" * 2 * ROW_LIMIT})
    bad, good = read(tmp_path / "a.jsonl", f'{huge}\n{{"text": "b"}}\n')
    assert isinstance(bad, BadRow)
    assert ("limit of 16,777,216" in bad.problem, good.line) == (True, 2)
    for name, content in (("a.json", f"[{huge}]"), ("a.csv", f"text\n{'a' * 2 * ROW_LIMIT}")):
        with pytest.raises(UserError, match="limit of 16,777,216"):
            read(tmp_path / name, content)


def test_a_quote_that_stays_open_in_a_tsv_is_text(tmp_path):
    rows = read(tmp_path / "a.tsv", 'a\ttext\n1\t"x\n2\ty\n')
    assert [row.text("text") for row in rows] == ['"x', "y"]


@pytest.mark.parametrize("cell", ["def f():\n\treturn 1", "if x {\n\ty\n}", 'a "b"\nc', "a\tb\nc\td"])
def test_a_quoted_cell_of_a_tsv_may_hold_lines_and_tabs(tmp_path, cell):
    csv.writer(text := io.StringIO(), "excel-tab").writerows([("a", "text"), ("1", cell), ("2", "y")])
    assert [row.text("text") for row in read(tmp_path / "a.tsv", text.getvalue())] == [cell, "y"]


@pytest.mark.parametrize(
    "second",
    [
        "Export,\nprompt,response\nc,d\n",
        '\ufeff"prompt","response"\r\nc,d\r\n',
        "Prompt, Response\nc,d\n",
    ],
)
def test_tables_that_were_joined_keep_their_rows_and_lose_their_headers(tmp_path, second):
    rows = read(tmp_path / "a.csv", f"Export,\nprompt,response\nprompt,b\n{second}")
    assert [(row.text("prompt"), row.text("response")) for row in rows] == [("prompt", "b"), ("c", "d")]


def test_only_an_exact_repeat_of_a_lone_name_is_a_header(tmp_path):
    assert [row.text("text") for row in read(tmp_path / "a.csv", "text\nText\ntext\nb\n")] == ["Text", "b"]


PAIRS = [{"prompt": "é, a", "response": "b"}, {"prompt": "c", "response": "d"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(map(json.dumps, PAIRS))),
        ("a.TXT", json.dumps(PAIRS, indent=2)),
        ("a.txt", "prompt\tresponse\r\né, a\tb\r\nc\td\r\n".encode("utf-8-sig")),
        ("a.txt", "Our questions\n\nprompt\tresponse\né, a\tb\nc\td\n"),
        ("a.txt", 'prompt,response\n"é, a",b\nc,d\n'),
        ("a.csv.txt", "sep=|\nprompt|response\né, a|b\nc|d\n"),
    ],
    ids=range(6),
)
def test_rows_in_a_txt_file_are_rows(tmp_path, name, content):
    assert [row.cells for row in read(tmp_path / name, content)] == PAIRS
    assert not open_data(str(tmp_path)).is_documents


@pytest.mark.parametrize(
    "text",
    [
        "Well, well\nYes, yes\n",
        "Text, code, and more\nare what this is about.\n",
        "\tIt was night.\n\tIt rained.\n",
        "1\tIn the spring\n2\tAnd the fall\n",
        '{"a": 1} is an object.\n',
        "[1] A note\n",
        "Alice\tHello there\nBob\tGood day\n",
    ],
)
def test_prose_in_a_txt_file_is_one_text(tmp_path, text):
    assert [row.text("text") for row in read(tmp_path / "a.txt", text)] == [text]


def test_a_prompts_file_with_tabs_is_a_table_only_if_its_column_is_named(tmp_path):
    (path := tmp_path / "p.txt").write_text("q\tid\none\t1\n")
    assert len(prompts.from_file(str(path), prompts.PromptColumns(), 9)) == 2
    assert [
        prompt.asked for prompt in prompts.from_file(str(path), prompts.PromptColumns(prompt="q"), 9)
    ] == ["one"]


def test_prompts_come_from_lines_a_column_or_a_template(tmp_path):
    (tmp_path / "p.txt").write_text("one \n\ntwo\n")
    (table := tmp_path / "p.csv").write_text("q,a\nthree,3\n")

    def asked(path, encoding=None, **columns):
        return [
            prompt.asked
            for prompt in prompts.from_file(str(path), prompts.PromptColumns(**columns), 9, encoding)
        ]

    assert asked(tmp_path / "p.txt") == ["one ", "two"]
    assert asked(table, prompt="q", usual_prompt="a") == asked(table, usual_prompt="q") == ["three"]
    assert asked(table, template="{q}={a}") == ["three=3"]
    assert [templated_prompt("x", template) for template in ("{q}?", "{q}={a}")] == ["x?", "x"]
    (tmp_path / "old.txt").write_text("café", encoding="cp1252")
    assert asked(tmp_path / "old.txt", "cp1252") == ["café"]
    with pytest.raises(UserError, match="--prompt-column"):
        asked(table)


def test_what_is_written_stays_as_it_is(tmp_path):
    assert read(tmp_path / "a.jsonl", '{"text": 1.50}')[0].text("text") == "1.50"
    assert [row.text("text") for row in read(tmp_path / "a.tsv", 'text\n"Hi"\n"Hi," I said\n')] == [
        '"Hi"',
        '"Hi," I said',
    ]


def test_a_column_that_only_later_rows_have_is_reported(llama):
    (source,) = data.corpus([{"text": "a"}, {"text": "b", "context": "c"}], data.tokenizer_in(llama)).sources
    assert "a column that the first lacks, and that is not used (line 2)" in source.notes[0]
