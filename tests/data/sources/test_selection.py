"""Which files of a folder are read."""

import json
import shutil
import subprocess

import pytest

from tests.support import buckets
from tpu_tune import UserError
from tpu_tune.config.settings import ReadSettings
from tpu_tune.data.sources.formatted import open_sources
from tpu_tune.data.sources.source import open_data

CODE = {f"src/{number}.py": "x = 1\n" * 500 for number in range(12)}
RUN = {"out/config.yaml": "format_version: 1\nrecord:\n  chat: true\n", "out/metrics.jsonl": '{"step": 1}\n'}


def rows(word, count=2, columns=("prompt", "response")):
    return f"{json.dumps(dict.fromkeys(columns, word))}\n" * count


@pytest.fixture
def read(tmp_path):
    """Writes files, and gives the kind and the names of those that are read."""

    def read(files, name="", without=(), **settings):
        for relative, content in files.items():
            (tmp_path / relative).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / relative).write_text(content)
        held_out = [str(tmp_path / other) for other in without]
        source = open_data(str(tmp_path / name), held_out, ReadSettings(**settings))
        return "texts" if source.is_documents else "rows", [file.relative for file in source.files]

    return read


@pytest.mark.parametrize("name", ["ds", "ds/*.jsonl"])
@pytest.mark.parametrize("held_out", ["ds/b.jsonl", "ds/../ds/b*", "copy.jsonl"])
def test_held_out_files_are_not_trained_on(read, name, held_out):
    files = {"ds/a.jsonl": rows("a"), "ds/b.jsonl": rows("b"), "copy.jsonl": rows("b")}
    assert read(files, name, [held_out]) == ("rows", ["a.jsonl"])


def test_held_out_texts_are_not_trained_on(read):
    assert read({"a.txt": "a", "b.txt": "b", "more/c.txt": "c"}, without=["more"]) == (
        "texts",
        ["a.txt", "b.txt"],
    )


def test_a_file_can_be_named_for_both_training_and_evaluation(read, capsys):
    assert read({"a.jsonl": rows("a")}, "a.jsonl", ["a.jsonl"]) == ("rows", ["a.jsonl"])
    assert "is also the evaluation data" in capsys.readouterr().err


@pytest.mark.parametrize("held_out", ["b.jsonl", "b.*"])
def test_a_source_of_a_mix_cannot_be_held_out(read, tmp_path, held_out):
    read({"a.jsonl": rows("a"), "b.jsonl": rows("b")})
    names = [str(tmp_path / name) for name in ("a.jsonl", "b.jsonl")]
    with pytest.raises(UserError, match=r"b.jsonl is held out.*out of --data"):
        open_sources(names, ReadSettings(), without=[str(tmp_path / held_out)])


@pytest.mark.parametrize(
    "form",
    ["{}.jsonl", "{}-00000-of-00001.jsonl", "{}/0.jsonl", "qa_{}1.jsonl", "qa_{0}/{0}ed.jsonl", "{}.txt"],
)
def test_splits_are_never_read_together(read, form):
    splits = {form.format(split): split for split in ("train", "validation", "test")}
    files = {name: split if form == "{}.txt" else rows(split) for name, split in splits.items()}
    with pytest.raises(UserError, match=r"mixes splits.*--eval-data"):
        read(files)
    assert read(files, without=[form.format("validation")])[1] == [form.format("train")]


def test_words_that_only_hold_the_name_of_a_split_are_no_split(read):
    files = {"eval_tasks/train.jsonl": rows("a"), "latest.jsonl": rows("b"), "notices.jsonl": rows("c")}
    assert read(files) == ("rows", list(files))


@pytest.mark.parametrize("other", ["test-00000-of-00002-8c7c51afc6d45980.jsonl", "Held_out set.jsonl.txt"])
def test_a_name_that_is_only_a_split_needs_no_sibling(read, other):
    with pytest.raises(UserError, match="mixes splits"):
        read({"faq.jsonl": rows("a"), other: rows("b")})


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "train_dev_tools.jsonl"],
        ["billing_faq.jsonl", "blood_test_faq.jsonl"],
        ["dev_questions.jsonl", "sales_questions.jsonl"],
        ["the-night-train.txt", "the-test.txt"],
    ],
)
def test_a_word_inside_a_name_is_no_split(read, names):
    files = {f"ds/{name}": name if name.endswith(".txt") else rows(name) for name in names}
    assert read(files, "ds")[1] == read({"other.jsonl": rows("c")}, "ds", ["other.jsonl"])[1] == names


@pytest.mark.parametrize(
    "beside",
    [
        {"prepare.py": "x = 1\n" * 20_000},
        {"prepare.py": "x = 1", ".gitignore": "*.jsonl"},
        {".gitignore": "*"},
        {"notes.txt": "From May.", "cover.png": "\0" * 10**5, "stats.json": '{"rows": 2}', "~$a.xlsx": "x"},
        RUN,
    ],
    ids=range(5),
)
@pytest.mark.parametrize("columns", [("prompt", "response"), ("q", "a")], ids=str)
def test_what_lies_beside_a_table_does_not_make_it_text(read, beside, columns):
    assert read({"a.jsonl": rows("a", 2, columns), **beside}) == ("rows", ["a.jsonl"])


def test_named_columns_show_that_an_ignored_table_is_the_data(read):
    files = {"data/a.jsonl": rows("a", 2, ("q", "a")), "a.py": "x", "b.py": "y", ".gitignore": "data/"}
    assert read(files) == ("texts", ["a.py", "b.py"])
    assert read(files, prompt_column="q", response_column="a") == ("rows", ["data/a.jsonl"])


def test_a_folder_of_code_leaves_out_its_tables_and_runs_and_keeps_its_tests(read):
    kept = {"package.json": '{"name": "a"}', **CODE, "test/test_train.py": "x = 2"}
    assert read({**kept, "test/fixture.jsonl": rows("a"), **RUN}) == ("texts", sorted(kept))


FEW_SCRIPTS = dict(list(CODE.items())[:9])


@pytest.mark.parametrize("code", [FEW_SCRIPTS, {"main.py": "x = 1\n" * 500}], ids=["nine", "one"])
def test_a_fixture_does_not_displace_code(read, code):
    assert read({**code, "tests/sample.jsonl": rows("a")}) == ("texts", list(code))


def test_a_training_set_outranks_a_few_scripts(read):
    assert read({**FEW_SCRIPTS, "train.jsonl": rows("a"), ".gitignore": "*.jsonl"}) == (
        "rows",
        ["train.jsonl"],
    )


@pytest.mark.parametrize(
    "files",
    [
        {**CODE, "train.jsonl": rows("a")},
        {**CODE, "sets/train/0.jsonl": rows("a")},
        {**FEW_SCRIPTS, "sample.jsonl": rows("a")},
        {"a.py": "x", "b.py": "y", "results.jsonl": rows("a", 50, ["text"]), ".gitignore": "results.*"},
    ],
    ids=range(4),
)
def test_examples_that_may_be_the_data_are_not_dropped_for_code(read, files):
    with pytest.raises(UserError, match=r"holds both rows.*\*.jsonl' or .*\*.py'"):
        read(files)


def test_a_config_beside_rows_in_json_is_passed_over(read):
    files = {"config.json": '{"seed": 1}', "train.json": json.dumps([{"text": "a"}, {"text": "b"}])}
    assert read(files) == ("rows", ["train.json"])


@pytest.mark.parametrize("texts", [CODE, {"book.txt": "word " * 2000}], ids=["code", "prose"])
def test_much_of_both_rows_and_text_is_refused(read, texts):
    with pytest.raises(UserError, match=r"holds both rows \(a.jsonl\) and texts.*/\*\*/\*.jsonl"):
        read({"a.jsonl": rows("a", 500), **texts})


IGNORING = {
    ".gitignore": "\r\n".join(
        ["\ufeff*.yaml", "!keep.yaml", "/top.py", "build/", "!build/a.py", "bad\\", "v/*", "!v/a.py"]
    ),
    "sub/.gitignore": "# Ours\n!open.yaml\nlocal.py \n!deep/\n",
    **dict.fromkeys(["a.py", "keep.yaml", "local.py", "sub/open.yaml", "sub/top.py", "v/a.py"], "kept"),
    **dict.fromkeys(["keys.yaml", "top.py", "build/a.py", "sub/keys.yaml", "sub/local.py", "v/b.py"], "not"),
    "sub/deep/keys.yaml": "not",
}
KEPT = [name for name, content in IGNORING.items() if content == "kept"]


def test_texts_that_git_ignores_are_read_only_if_they_are_named(read):
    assert read(IGNORING) == read({}, "**/*.*") == ("texts", KEPT)
    assert read({}, "keys.yaml") == read({}, "keys.*") == ("texts", ["keys.yaml"])
    with pytest.raises(UserError, match="excludes all of its text"):
        read({"all/.gitignore": "*", "all/a.txt": "a"}, "all")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_keeps_the_same_files(read, tmp_path):
    _, ours = read(IGNORING)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    theirs = subprocess.check_output(listing, cwd=tmp_path, text=True).split()
    assert ours == [name for name in theirs if ".gitignore" not in name]


def test_a_bucket_is_chosen_from_as_a_folder_is():
    with buckets.serving() as server:
        for name in (".gitignore", "a.py", "keep.yaml", "keys.yaml"):
            server.put(f"code/{name}", IGNORING[name].encode())
        server.put("code/held.py", b"held")
        source = open_data("gs://bucket/code", ["gs://bucket/code/held.py"])
    assert [file.relative for file in source.files] == ["a.py", "keep.yaml"]
