import json

import pytest

import tpu_tune


@pytest.fixture
def clean(tmp_path):
    def run(data, **settings):
        report = tpu_tune.clean_data(data, tmp_path / "out/clean.jsonl", **settings)
        kept = [json.loads(line) for line in (tmp_path / "out/clean.jsonl").read_text().splitlines()]
        events = json.loads((tmp_path / "out/clean.report.json").read_text())["rows"]
        assert report.read == len(kept) + sum(report.removed.values())
        return kept, events

    return run
