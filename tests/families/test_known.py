import pytest

from tpu_tune.families import hf_id, known_config
from tpu_tune.model.weight_table import parameter_count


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
    assert parameter_count(known_config(name)) == parameters


@pytest.mark.parametrize(
    ("handle", "expected"),
    [
        ("keras/gemma/keras/gemma_1.1_instruct_2b_en/4", "google/gemma-1.1-2b-it"),
        ("keras/gemma3/keras/gemma3_1b", "google/gemma-3-1b-pt"),
        ("keras/qwen/keras/qwen2.5_instruct_0.5b_en/1", "Qwen/Qwen2.5-0.5B-Instruct"),
        ("keras/gemma3/keras/gemma3_4b_text/1", None),
        ("someone/gemma/keras/gemma_2b_en/1", None),
    ],
)
def test_official_presets_have_their_hugging_face_id(handle, expected):
    assert hf_id(f"kaggle://{handle}") == expected
