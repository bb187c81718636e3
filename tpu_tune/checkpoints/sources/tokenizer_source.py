"""The tokenizer of a model that cannot be tuned, with the few sizes that reading data needs."""

import functools
import sys
from typing import Any

from tpu_tune.checkpoints.sources.location import Location
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.tokenization import tokenizer
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.storage.files import read_json

_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
"""The names that model types have for their context length."""
_NO_LIMIT = sys.maxsize


class TokenizerSource:
    def __init__(self, location: Location, config: dict[str, Any], refusal: str) -> None:
        """`config` is the model's config.json, or empty. `refusal` says why the model cannot be tuned."""
        self.refusal, self._folder = refusal, location.folder
        location.files([*tokenizer.FILES, "generation_config.json"])
        text_config = config.get("text_config")
        self._configs = [text_config, config] if isinstance(text_config, dict) else [config]

    @functools.cached_property
    def vocab(self) -> int:
        """The rows of the model's tables, or else the tokenizer's size."""
        if stated := _first_size(self._configs, "vocab_size"):
            return stated
        backend = Tokenizer(self._folder, self._end_ids, _NO_LIMIT, Prompting()).backend
        return max(backend.get_vocab().values()) + 1

    @functools.cached_property
    def max_positions(self) -> int:
        stated = _first_size(self._configs, *_POSITIONS)
        return stated or _first_size([self._read("tokenizer_config.json")], "model_max_length") or _NO_LIMIT

    @property
    def start_id(self) -> int | None:
        return next(iter(self._token_ids("bos_token_id")), None)

    def tokenizer(self, prompting: Prompting, vocab: int | None = None) -> Tokenizer:
        """`vocab` is for a vocabulary that has gained tokens."""
        return Tokenizer(self._folder, self._end_ids, vocab or self.vocab, prompting)

    @property
    def _end_ids(self) -> list[int]:
        return self._token_ids("eos_token_id")

    def _token_ids(self, name: str) -> list[int]:
        configs = [self._read("generation_config.json"), *reversed(self._configs)]
        ids: Any = next((config[name] for config in configs if config.get(name) is not None), [])
        return [i for i in (ids if isinstance(ids, list) else [ids]) if type(i) is int]

    def _read(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name) if (self._folder / name).is_file() else {}


def _first_size(configs: list[dict[str, Any]], *names: str) -> int | None:
    values = (config.get(name) for config in configs for name in names)
    return next((value for value in values if type(value) is int and 0 < value < _NO_LIMIT), None)
