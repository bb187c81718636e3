"""The Hub's path through huggingface_hub itself, and a bucket's through gcsfs."""

import errno
import itertools
import os
import re
import time
import types

import huggingface_hub
import pytest
from huggingface_hub import file_download
from huggingface_hub.utils import _http, _xet

from tests.support import buckets, hub
from tests.support.disks import leave_free
from tpu_tune import UserError
from tpu_tune.checkpoints.sources.location import Location

MODEL, TOKEN = "someone/model", "made-up-token-for-this-test"
FILES = {"config.json": b"{}", "a.safetensors": b"a" * 4096, "b.safetensors": bytes(range(256)) * 24}
SHARDS = ["a.safetensors", "b.safetensors"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    for name, content in FILES.items():
        (tmp_path / "model" / name).write_bytes(content)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    for module in (file_download, _http):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    with hub.serving(tmp_path / "model", tmp_path / "cache") as server:
        yield server


def test_only_what_is_missing_must_fit_the_disk(server, tmp_path, monkeypatch):
    location = Location(MODEL)
    leave_free(monkeypatch, 7 * 1024)
    message = f"10.0 KiB left to download, and {tmp_path}/cache has 7.0 KiB free.*HF_HOME.*--cache-dir"
    with pytest.raises(UserError, match=message):
        location.required(SHARDS)
    assert server.sent == [("config.json", 0)]
    location.required(SHARDS[:1])
    assert [file.read_bytes() for file in location.required(SHARDS)] == [FILES[name] for name in SHARDS]

    server.commit = "d" * 40  # A new commit with the same weights takes no space.
    leave_free(monkeypatch, 0)
    assert len(Location(MODEL).required(SHARDS)) == 2


def test_a_cut_download_is_resumed(server):
    server.cuts["b.safetensors"] = iter([2000, 0, 1000])
    assert Location(MODEL).required(SHARDS)[1].read_bytes() == FILES["b.safetensors"]
    assert [start for name, start in server.sent if name == "b.safetensors"] == [0, 2000, 2000, 3000]


@pytest.mark.parametrize("name", ["config.json", "b.safetensors"])
def test_a_download_that_stays_cut_is_explained(server, name):
    server.cuts[name] = itertools.repeat(1)
    with pytest.raises(UserError, match=r"was cut off \(RemoteProtocolError.*same command again"):
        Location(MODEL).required(SHARDS)
    server.cuts.clear()
    assert len(Location(MODEL).required(SHARDS)) == 2
    assert server.sent.count(("a.safetensors", 0)) == 1


@pytest.mark.parametrize(("first_answers", "message"), [([], "cannot be reached"), ([None], "was cut off")])
def test_a_cut_listing_is_not_taken_for_a_model_without_weights(server, first_answers, message):
    server.cuts["tree"] = itertools.chain(first_answers, itertools.repeat(1))
    with pytest.raises(UserError, match=message):
        Location(MODEL).weight_files("a.safetensors", "index.json")


def test_a_cut_in_xets_storage_is_explained(server, tmp_path, monkeypatch):
    """Large files come that way, through a client in Rust."""
    settings = {
        "CACHE": str(tmp_path / "xet"),
        "CLIENT_RETRY_MAX_ATTEMPTS": "1",
        "CLIENT_RETRY_BASE_DELAY": "1ms",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"HF_XET_{name}", value)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    location, server.in_xet = Location(MODEL), True
    _xet.abort_xet_session()  # A session reads its settings once.
    try:
        with pytest.raises(UserError, match=r"was cut off.*same command again"):
            location.required(SHARDS[:1])
    finally:
        _xet.abort_xet_session()
    assert ("xet", 0) in server.sent


def test_files_that_another_library_cached_need_no_listing(server, capsys):
    huggingface_hub.hf_hub_download(MODEL, "a.safetensors")
    server.cuts["tree"] = itertools.repeat(1)
    assert len(Location(MODEL).files(SHARDS)) == 1
    assert "only the cached ones are used" in capsys.readouterr().err


@pytest.mark.parametrize("refused", ["", "safetensors", "tree"])
def test_the_reason_for_a_403_is_passed_on(server, refused):
    reason = f"Please enable access to public gated repositories in the token {TOKEN} \x1b[2J"
    server.refusal = refused, 403, {"X_Error_Message": reason}
    with pytest.raises(UserError, match=r"settings/tokens.*Please enable access to public gated") as caught:
        Location(MODEL).required(SHARDS)
    assert r"in the token [token] \x1b[2J" in str(caught.value)


@pytest.mark.parametrize(
    ("status", "code", "reason", "message"),
    [
        (403, "GatedRepo", "Your request awaits review.", "is gated.*account of your token.*awaits review"),
        (401, "GatedRepo", "Please log in.", "is gated.*set HF_TOKEN"),
        (401, "", "Invalid credentials in Authorization header", "401.*Check HF_TOKEN.*Invalid credentials"),
        (401, "RepoNotFound", "Repository not found", "neither a folder here nor a model"),
    ],
)
def test_other_refusals_give_the_next_step(server, status, code, reason, message):
    server.refusal = "", status, {"X_Error_Code": code, "X_Error_Message": reason}
    with pytest.raises(UserError, match=message):
        Location(MODEL)


def test_a_disk_that_fills_meanwhile(server, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(file_download, "http_get", full)
    with pytest.raises(UserError, match=r"cache filled up.*Free some space"):
        Location(MODEL)


def test_a_buckets_model_must_fit_the_disk_too(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with buckets.serving() as server:
        for name, content in FILES.items():
            server.put(f"model/{name}", content)
        location = Location("gs://bucket/model")
        leave_free(monkeypatch, 7 * 1024)
        with pytest.raises(UserError, match=rf"10.0 KiB left.*{re.escape(str(tmp_path))}.*XDG_CACHE_HOME"):
            location.required(SHARDS)
        assert [file.name for file in location.folder.iterdir()] == ["config.json"]
        location.required(SHARDS[:1])
        assert len(location.required(SHARDS)) == 2
