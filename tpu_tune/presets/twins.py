"""Hugging Face's ids for the models that KerasHub's presets hold, so that an adapter can name its base."""

import re

_SIZE = r"(?P<size>[\d.]+)"
_IT = "(?P<it>instruct_)?"
# A pattern for the preset's name, the id with {size}, and that id's endings for a base and an instruction
# model.
_TWINS = (
    (rf"gemma_{_IT}{_SIZE}b_en", "google/gemma-{}b", "", "-it"),
    (rf"gemma_1\.1_{_IT}{_SIZE}b_en", "google/gemma-1.1-{}b", "", "-it"),
    (rf"gemma2_{_IT}{_SIZE}b_en", "google/gemma-2-{}b", "", "-it"),
    (rf"gemma3_{_IT}{_SIZE}b", "google/gemma-3-{}b", "-pt", "-it"),
    (rf"gemma3_{_IT}{_SIZE}m", "google/gemma-3-{}m", "", "-it"),
    (rf"llama2_{_IT}{_SIZE}b_en", "meta-llama/Llama-2-{}b", "-hf", "-chat-hf"),
    (rf"qwen2\.5_coder_{_IT}{_SIZE}b", "Qwen/Qwen2.5-Coder-{}B", "", "-Instruct"),
    (rf"llama3_{_IT}{_SIZE}b_en", "meta-llama/Meta-Llama-3-{}B", "", "-Instruct"),
    (rf"llama3\.1_{_IT}{_SIZE}b", "meta-llama/Llama-3.1-{}B", "", "-Instruct"),
    (rf"llama3\.2_{_IT}{_SIZE}b", "meta-llama/Llama-3.2-{}B", "", "-Instruct"),
    (rf"mistral_{_IT}{_SIZE}b_en", "mistralai/Mistral-{}B", "-v0.1", "-Instruct-v0.1"),
    (rf"mistral_0\.3_{_IT}{_SIZE}b_en", "mistralai/Mistral-{}B", "-v0.3", "-Instruct-v0.3"),
    (rf"mixtral_8_{_IT}{_SIZE}b_en", "mistralai/Mixtral-8x{}B", "-v0.1", "-Instruct-v0.1"),
    (rf"qwen2\.5_{_IT}{_SIZE}b_en", "Qwen/Qwen2.5-{}B", "", "-Instruct"),
    (rf"qwen3_{_IT}{_SIZE}b_en", "Qwen/Qwen3-{}B", "", ""),
)


def official_name(handle: str) -> str | None:
    """The preset's name, if Keras itself publishes this Kaggle handle."""
    found = re.fullmatch(r"kaggle://keras/[^/]+/keras/([^/]+)(/\d+)?", handle, re.I)
    return found[1] if found else None


def twin(handle: str) -> str | None:
    for pattern, name, *endings in _TWINS:
        if found := re.fullmatch(pattern, official_name(handle) or ""):
            return name.format(found["size"]) + endings[bool(found["it"])]
    return None
