import gzip
import importlib.util
import json

import numpy as np
import pandas
import pyarrow.parquet
import pytest

from tests.support import buckets, data, models, styles
from tpu_tune import UserError

ROWS = [{"prompt": "hi", "response": "007"}, {"prompt": "é?", "response": "NA"}]


@pytest.fixture
def tokenizer(llama):
    return data.tokenizer_in(llama)


@pytest.fixture
def wanted(tokenizer, tmp_path):
    return data.items(models.write_rows(tmp_path / "plain.jsonl", ROWS), tokenizer)


def texts(source, tokenizer, **settings):
    return [tokenizer.decode(ids[1:-1]) for ids, _ in data.items(source, tokenizer, **settings)]


def test_a_folder_or_glob_of_tables(tmp_path, tokenizer, wanted, capsys):
    (folder := tmp_path / "my data [1]" / "deep").mkdir(parents=True)
    (folder / "0.jsonl.gz").write_bytes(gzip.compress(json.dumps(ROWS[0]).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[1:]), folder / "1.parquet")
    (folder.parent / "README.md").write_text("About")
    assert data.items(folder.parent, tokenizer) == wanted
    assert "passed over README.md" in capsys.readouterr().err
    assert data.items(f"{folder.parent}/**/[01].*", tokenizer) == wanted
    with pytest.raises(UserError, match="matches no file"):
        data.items(f"{folder}/*.csv", tokenizer)


def test_a_folder_of_code(tmp_path, tokenizer, capsys):
    files = {"a.py": b"x = 1\r\n", "b/package.json": b"{}", "b/logo.png": b"\x89PNG\0", ".git/HEAD": b"ref"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert texts(tmp_path, tokenizer) == ["x = 1\n", "{}"]
    data.corpus(tmp_path, tokenizer).fitted(8)
    warnings = capsys.readouterr().err
    assert "passed over .git" in warnings
    assert f"1 binary file(s) passed over ({tmp_path}/b/logo.png" in warnings


def test_parquet_adds_no_nulls_to_tool_calls(tmp_path, llama):
    other = json.loads(json.dumps(styles.WITH_TOOLS).replace("city", "town"))
    rows, tokenizer = (
        [{"messages": styles.WITH_TOOLS}, {"messages": other}],
        data.tokenizer_in(llama, chat_template=styles.QWEN_3),
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert data.items(tmp_path / "a.parquet", tokenizer) == data.items(rows, tokenizer)


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        pandas.DataFrame,
        pyarrow.Table.from_pylist,
        lambda rows: {k: np.array([r[k] for r in rows]) for k in rows[0]},
    ],
)
def test_objects_in_python(tokenizer, wanted, make):
    assert data.items(make(ROWS), tokenizer) == wanted


def test_lists_of_texts_and_of_sources(tmp_path, tokenizer):
    assert (
        texts(["one", "two words"], tokenizer)
        == texts(pandas.Series(["one", "two words"]), tokenizer)
        == ["one", "two words"]
    )
    (tmp_path / "a.txt").write_text("text")
    assert len(data.corpus([str(tmp_path / "a.txt"), pandas.DataFrame(ROWS)], tokenizer).sources) == 2
    for given, message in (
        (["missing.jsonl", "other.csv"], "missing.jsonl does not exist"),
        (pandas.DataFrame({"text": ["a", None]}), "given in Python, line 2: 'text' must be text"),
        ({"a.txt": 0.8, "b.txt": 0.2}, "data_weights"),
        ([{"text": object()}], "Row 1 .* holds a object"),
        (7, "cannot be a int"),
    ):
        with pytest.raises(UserError, match=message):
            data.corpus(given, tokenizer)


def test_a_bucket(tokenizer, wanted):
    with buckets.serving() as server:
        for number, row in enumerate(ROWS):
            server.put(f"set/{number}.jsonl.gz", gzip.compress(json.dumps(row).encode()))
        assert (
            data.items("gs://bucket/set", tokenizer)
            == data.items("gs://bucket/set/*.gz", tokenizer)
            == wanted
        )
        assert data.items("gs://bucket/set/1.jsonl.gz", tokenizer) == wanted[1:]
        for name in ("gs://bucket/none.csv", "gs://private/a.csv"):
            with pytest.raises(UserError, match=f"Cannot use {name}.*gcloud auth"):
                data.items(name, tokenizer)


@pytest.mark.parametrize(
    ("name", "extra"),
    [("tfds:imdb_reviews:train[:10%]", "tfds,tensorflow"), ("hf:a/b:main:test", "datasets")],
)
def test_a_missing_extra_gets_its_install_command(name, extra, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=rf"pip install 'tpu-tune\[{extra}\]'"):
        data.corpus(name)


@pytest.mark.parametrize("present", [["tensorflow"], ["tensorflow", "tensorflow_datasets"]], ids=str)
def test_tensorflow_is_not_advised_where_a_build_of_it_is(present, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in present or None)
    with pytest.raises(UserError, match=r"pip install 'tpu-tune\[tfds\]'$"):
        data.corpus("tfds:imdb_reviews")
