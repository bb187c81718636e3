import re

import pytest
import tokenizers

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
