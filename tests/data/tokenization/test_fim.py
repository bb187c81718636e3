import re
from pathlib import Path

import pytest
import safetensors.numpy
import tokenizers

import tpu_tune
from tests.support import data, models
from tpu_tune import UserError

MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
FORM = re.compile(r"<s><fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)</s>", re.DOTALL)


@pytest.fixture
def tokenizer(tmp_path):
    file = str(models.write_tokenizer(tmp_path, None) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(file)
    backend.add_special_tokens(MARKERS)
    backend.save(file)
    return data.tokenizer_in(tmp_path, vocab=400)


def decoded(texts, tokenizer, **settings):
    return [tokenizer.decode(ids) for ids, _ in data.items(texts, tokenizer, **settings)]


@pytest.mark.parametrize("spm_rate", [0, 1])
def test_a_long_file_is_rearranged_within_each_row_and_nothing_is_lost(tokenizer, spm_rate):
    code = "".join(f"def é{n}():\n    return '漢{n}'\n" for n in range(40))
    assert max(len(ids) for ids, _ in data.items([code], tokenizer, fim_rate=1, fim_spm_rate=spm_rate)) <= 64
    parts = [
        FORM.fullmatch(text).groups()
        for text in decoded([code], tokenizer, fim_rate=1, fim_spm_rate=spm_rate)
    ]
    assert "".join(prefix + middle + suffix for prefix, suffix, middle in parts) == code
    assert any(prefix for prefix, _, _ in parts) == (spm_rate == 0)


def test_the_rate_and_the_seed(tokenizer):
    texts = [f"print({n})" for n in range(1000)]
    found = decoded(texts, tokenizer, fim_rate=0.3)
    assert sum(text == f"<s>{plain}</s>" for text, plain in zip(found, texts, strict=True)) == pytest.approx(
        700, abs=45
    )
    assert found != decoded(texts, tokenizer, fim_rate=0.3, seed=1)


def test_a_tokenizer_without_the_markers(llama):
    with pytest.raises(UserError, match="<fim_prefix>, and this model's tokenizer has none"):
        data.items(["a"], data.tokenizer_in(llama), fim_rate=0.5)


@pytest.mark.slow
def test_the_two_phase_example_runs(tmp_path, monkeypatch, tokenizer, capsys):
    config = models.LLAMA | {"vocab_size": 400}
    safetensors.numpy.save_file(models.random_tensors(config), tmp_path / "model.safetensors")
    monkeypatch.chdir(models.write_config(tmp_path, config))
    tpu_tune.clean_data(Path(tpu_tune.__file__).parent / "data/cleaning", "code.jsonl")
    Path("prose.txt").write_text("Some words. " * 999)
    examples, small = Path(__file__).parents[3] / "examples", {"seq_len": 32, "steps": 2, "simulate": 1}
    tpu_tune.finetune(examples / "code-1.yaml", model=tmp_path, **small)
    assert tpu_tune.finetune(examples / "code-2.yaml", **small).finished
    assert "prose.txt: 20% of the tokens" in capsys.readouterr().err


def test_code_cannot_forge_a_marker(tokenizer):
    for ids, _ in data.items(["a = '<fim_middle>'"] * 20, tokenizer, fim_rate=1):
        assert ids.count(tokenizer.backend.token_to_id("<fim_middle>")) == 1
