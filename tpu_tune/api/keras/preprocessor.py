"""The model's tokenizer and row length, with the interface of KerasHub's `CausalLMPreprocessor`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import BatchSettings
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError, brief


class TextTokenizer:
    """Texts to ids and back, without start and end tokens. It takes one text, or a list of them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def tokenize(self, texts: Any) -> Any:
        ids = [self._tokenizer.encode(text) for text in _texts(texts)]
        return ids[0] if isinstance(texts, str | bytes) else ids

    __call__ = tokenize

    def detokenize(self, ids: Any) -> Any:
        if len(ids) and np.ndim(ids[0]):
            return [self.detokenize(row) for row in ids]
        return self._tokenizer.decode([int(one) for one in ids])

    def vocabulary_size(self) -> int:
        return self._tokenizer.backend.get_vocab_size()

    def get_vocabulary(self) -> list[str]:
        ids = self._tokenizer.backend.get_vocab()
        return sorted(ids, key=ids.get)

    def token_to_id(self, token: str) -> int | None:
        return self._tokenizer.backend.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self._tokenizer.backend.id_to_token(token_id)

    @property
    def start_token_id(self) -> int | None:
        token = self._tokenizer.start_token
        return self.token_to_id(token) if token else None

    @property
    def end_token_id(self) -> int:
        return self._tokenizer.end

    @property
    def pad_token_id(self) -> int:
        return self._tokenizer.pad

    @property
    def special_token_ids(self) -> list[int]:
        added = self._tokenizer.backend.get_added_tokens_decoder()
        return sorted(token_id for token_id, token in added.items() if token.special)


class Preprocessor:
    """`fit` reads `sequence_length` here. With None, it chooses one that keeps every example."""

    def __init__(self, tokenizer: Callable[[], Tokenizer], sequence_length: int | None = None) -> None:
        self._tokenizer, self.sequence_length = tokenizer, sequence_length

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sequence_length":
            value = parse(BatchSettings, {"seq_len": value}).seq_len
        elif name != "_tokenizer":
            raise UserError(
                f"The preprocessor's {name} cannot be set, only its sequence_length. For tokens of your own "
                "choice, give fit rows with input_ids."
            )
        super().__setattr__(name, value)

    @property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self._tokenizer())

    def __call__(self, texts: Any, sequence_length: int | None = None) -> tuple[Any, np.ndarray, np.ndarray]:
        """`(x, y, sample_weight)` with a row for each text, cut off or padded. `fit` packs instead."""
        tokenizer = self._tokenizer()
        rows = [tokenizer.with_start(tokenizer.encode(text)) for text in _texts(texts)]
        length = sequence_length or self.sequence_length or max(map(len, rows))
        ids, mask = self._padded([[*row[:length], tokenizer.end] for row in rows], length + 1, texts)
        return {"token_ids": ids[..., :-1], "padding_mask": mask[..., :-1]}, ids[..., 1:], mask[..., 1:]

    def generate_preprocess(self, texts: Any, sequence_length: int | None = None) -> dict[str, np.ndarray]:
        """What the model and its backbone take: a row for each text, without an end token."""
        tokenizer = self._tokenizer()
        rows = [tokenizer.with_start(tokenizer.encode(text)) for text in _texts(texts)]
        length = sequence_length or self.sequence_length or max(map(len, rows))
        ids, mask = self._padded([row[:length] for row in rows], length, texts)
        return {"token_ids": ids, "padding_mask": mask}

    def generate_postprocess(self, inputs: Mapping[str, Any]) -> Any:
        """The texts of `token_ids`, without padding and special tokens."""
        ids, tokenizer = np.asarray(inputs["token_ids"]), self.tokenizer
        kept = np.asarray(inputs["padding_mask"], bool) & ~np.isin(ids, tokenizer.special_token_ids)
        if ids.ndim == 1:
            return tokenizer.detokenize(ids[kept])
        return [tokenizer.detokenize(row[mask]) for row, mask in zip(ids, kept, strict=True)]

    def _padded(self, rows: Sequence[list[int]], length: int, texts: Any) -> tuple[np.ndarray, np.ndarray]:
        """Ids and their mask, (rows, length), or (length,) if `texts` is one text."""
        mask = np.arange(length) < np.array([len(row) for row in rows])[:, None]
        ids = np.full(mask.shape, self._tokenizer().pad, np.int32)
        ids[mask] = [token for row in rows for token in row]
        return (ids[0], mask[0]) if isinstance(texts, str | bytes) else (ids, mask)


def _texts(value: Any) -> list[str]:
    if isinstance(value, str | bytes):
        value = [value]
    if isinstance(value, list | tuple):
        texts = value
    else:
        texts = value.tolist() if getattr(value, "ndim", 0) == 1 and hasattr(value, "tolist") else [value]
    for text in texts:
        if not isinstance(text, str | bytes):
            raise UserError(
                f"The preprocessor takes a text or a list of texts, and not {brief(text)}. Give chats, "
                "tables and data sets to fit as they are."
            )
    return [text.decode() if isinstance(text, bytes) else text for text in texts]
