import json
import os
import shutil

import pytest

from tests.support import data
from tpu_tune import UserError
from tpu_tune.data.sources import catalogs
from tpu_tune.data.tokenization import encoders
from tpu_tune.storage import folders, manifests

ROWS = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "tpu-tune"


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


def zero(path):
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))


@pytest.mark.parametrize("always_read", [0, 2**26], ids=["large", "small"])
@pytest.mark.parametrize("damage", [zero, os.unlink, lambda path: os.truncate(path, 4)])
def test_any_damaged_file_of_the_cache_is_made_again(cache, monkeypatch, damage, always_read):
    monkeypatch.setattr(manifests, "_ALWAYS_READ", always_read)
    fingerprint = data.corpus(ROWS).fingerprint()
    files = [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert {"ids", "labels", "index", "about.json", "answer", "rows.jsonl"} < {path.name for path in files}
    for path in files:
        damage(path)
        assert data.items(ROWS) == [([5, 6, 7], [-100, 6, 7])]
        assert data.corpus(ROWS).fingerprint() == fingerprint


def test_a_large_file_is_read_once_after_a_copy_and_not_again(cache, monkeypatch):
    monkeypatch.setattr(manifests, "_ALWAYS_READ", 3)
    folder = folders.cached("tokens", "key", lambda folder: (folder / "large").write_text("1234"))
    read, digest = [], manifests._digest
    monkeypatch.setattr(manifests, "_digest", lambda path: read.append(path.name) or digest(path))
    folders.cached("tokens", "key", pytest.fail)
    assert read == []
    shutil.move(shutil.copy(folder / "large", cache / "copy"), folder / "large")
    for _ in range(2):
        folders.cached("tokens", "key", pytest.fail)
    assert read == ["large"]


def test_a_fetched_split_without_a_manifest_is_adopted_and_outlives_a_failed_fetch(cache, monkeypatch):
    def fail(*_):
        raise UserError("No network.")

    monkeypatch.setattr(catalogs, "_check_libraries", fail)
    folder = cache / "catalogs" / folders.key_of(["hf", "a/b", "", "train", None, False])
    folder.mkdir(parents=True)
    (folder / "rows.jsonl").write_text("old")
    assert catalogs.fetch("hf:a/b").read_text() == "old"

    (folder / "rows.jsonl").write_text("changed")
    with pytest.raises(UserError, match="No network"):
        catalogs.fetch("hf:a/b")
    assert (folder / "rows.jsonl").read_text() == "changed"


def test_a_fingerprint_does_not_outlive_its_tokens(cache, monkeypatch):
    before = data.corpus(ROWS).fingerprint()
    shutil.rmtree(cache / "tokens")
    monkeypatch.setattr(encoders, "read_ids", lambda *_: ([5, 6, 8], [-100, 6, 8]))
    assert data.corpus(ROWS).fingerprint() != before


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_enter_the_cache(cache, exists):
    if exists:
        cache.mkdir()
        cache.chmod(0o755)
    data.corpus(ROWS).fingerprint()
    closed = [cache, *filter(os.path.isdir, cache.glob("*/*"))]
    assert [path.stat().st_mode & 0o777 for path in closed] == [0o700] * 4
