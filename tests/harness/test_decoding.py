import pytest

from tpu_tune.config.sampling import SamplingSettings
from tpu_tune.errors import UserError
from tpu_tune.harness.decoding import sampling_of


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({}, {"max_new_tokens": 256}),
        ({"until": "\n\n", "max_new_tokens": 5, "num_beams": 1}, {"max_new_tokens": 5, "stop": ("\n\n",)}),
        (
            {"until": [" a,b ", ""], "max_gen_toks": 5, "do_sample": False, "temperature": 1, "top_p": 0.9},
            {"max_new_tokens": 5, "stop": (" a,b ",)},
        ),
        (
            {"temperature": 0.7, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2},
            {"temperature": 0.7, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2},
        ),
        ({"do_sample": True, "temperature": 1, "top_k": 0}, {"temperature": 1.0}),
    ],
)
def test_generation_kwargs_become_settings(kwargs, expected):
    assert sampling_of("quiz", kwargs, 512) == SamplingSettings(**{"max_new_tokens": 256} | expected)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"typical_p": 0.5}, "Remove typical_p"),
        ({"num_beams": 4}, "no beam search"),
        ({"do_sample": True}, "temperature above 0"),
        ({"temperature": 1, "top_p": 2}, "at most 1"),
        ({"until": [1]}, "list of texts"),
        ({"max_gen_toks": 512}, "no room for a prompt in 512"),
    ],
)
def test_what_cannot_be_followed_is_refused(kwargs, message):
    with pytest.raises(UserError, match=f"task 'quiz'.*{message}"):
        sampling_of("quiz", kwargs, 512)
