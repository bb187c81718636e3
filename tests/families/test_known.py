import math

import pytest

from tpu_tune.families.known import known_config
from tpu_tune.model.config import weights


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        # The counts that KerasHub's presets state. It counts the tied heads of Llama 3.2 a second time.
        ("gemma_2b_en", 2_506_172_416),
        ("google/gemma-7b-it", 8_537_680_896),
        ("gemma2_2b_en", 2_614_341_888),
        ("google/gemma-2-9b-it", 9_241_705_984),
        ("gemma2_instruct_27b_en", 27_227_128_320),
        ("gemma3_1b", 999_885_952),
        ("gemma3_4b_text", 3_880_099_328),
        ("google/gemma-3-12b-it", 11_765_788_416),
        ("gemma3_27b", 27_009_002_240),
        ("llama3.1_instruct_8b", 8_030_261_248),
        ("llama3.2_1b", 1_498_482_688 - 128_256 * 2048),
        ("meta-llama/Llama-3.2-3B", 3_606_752_256 - 128_256 * 3072),
        ("mistralai/Mistral-7B-v0.3", 7_248_023_552),
        ("meta-llama/Llama-3.1-70B", pytest.approx(70.6e9, rel=1e-3)),
    ],
)
def test_built_in_sizes_give_the_published_parameter_count(name, parameters):
    model_config = known_config(name)
    assert (
        sum(
            math.prod(w.shape) * (model_config.layers if w.stacked else 1)
            for w in weights(model_config).values()
        )
        == parameters
    )
