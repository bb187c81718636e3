"""Writes a Hugging Face tokenizer as one of KerasHub's."""

import functools
import json
from pathlib import Path
from typing import Any

from tpu_tune import families
from tpu_tune.checkpoints.formats import merges_header, sentencepieces
from tpu_tune.console.display import warn
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.families.common.preset import serialized
from tpu_tune.families.common.tokenizer_class import (
    ASSETS,
    MERGES,
    ORIGINAL,
    PROTO,
    VOCABULARY,
    TokenizerClass,
)
from tpu_tune.storage.files import write_json


def warn_if_split_differently(kind: TokenizerClass) -> None:
    """A preset cannot state how text is split into words: only Tekken's class takes a pattern."""
    if kind.bpe_rules and kind.bpe_rules.pattern:
        warn(
            "KerasHub 0.32 does not split text into words as this model's tokenizer does, so runs of spaces "
            "and long numbers get other tokens there than in training. Give it token ids from transformers."
        )


class PresetTokenizerWriter:
    def __init__(self, tokenizer: Tokenizer, proto_file: Path) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend
        self._stored = json.loads(self._backend.to_str())
        is_byte_level = '"ByteLevel"' in json.dumps(self._stored["decoder"])
        self._is_bpe = is_byte_level and self._stored["model"]["type"] == "BPE"
        self._proto: Any = None
        if not self._is_bpe and proto_file.is_file():
            self._proto = sentencepieces.read_proto(proto_file)
        elif not self._is_bpe:
            self._proto = sentencepieces.to_proto(self._backend)
        if self._proto:
            self._tokens = {piece.piece for piece in self._proto.pieces}
        else:
            self._tokens = set(self._backend.get_vocab())

    @functools.cached_property
    def classes(self) -> list[str]:
        """The names of KerasHub's tokenizer classes that can hold this tokenizer."""
        if not (self._is_bpe or self._proto):
            return []
        return [name for name in families.TOKENIZER_CLASSES if self._fits(name)]

    def _fits(self, name: str) -> bool:
        kind = families.TOKENIZER_CLASSES[name]
        if kind.is_bpe != self._is_bpe:
            return False
        if kind.takes_start_and_end:  # And its other tokens can be added.
            return True
        return self._tokens >= {kind.start or kind.end, kind.end, *kind.required_tokens}

    def without_start(self, name: str) -> str:
        """The class to write in place of `name`, which differs if the model's texts have no start token.

        KerasHub's `generate` puts its tokenizer's start token before every prompt, whatever
        `add_start_token` says. Any byte-pair class can stand in for another, and Qwen's have no such token.
        """
        kind = families.TOKENIZER_CLASSES[name]
        if self._tokenizer.adds_start or not kind.start:
            return name
        for other in self.classes:
            its = families.TOKENIZER_CLASSES[other]
            if not its.start and its.end == self._tokenizer.end_token:
                return other
        warn(
            "KerasHub 0.32's generate puts a start token before every prompt, and this model's texts have "
            "none. Give it token ids, with preprocessor=None."
        )
        return name

    def write(self, folder: Path, name: str) -> dict[str, Any]:
        """Writes it as the class `name`, and gives that tokenizer's config."""
        kind = families.TOKENIZER_CLASSES[name]
        (folder / ASSETS).mkdir(parents=True)
        config: dict[str, Any] = {"proto": None}
        if self._is_bpe:
            config = self._write_bpe(folder, kind)
        else:
            (folder / PROTO).write_bytes(self._proto.SerializeToString())
        config |= {media.switch: self._tokens >= set(media.tokens.values()) for media in kind.media_tokens}
        result = serialized(name, config, "tokenizers")
        write_json(folder / "tokenizer.json", result)
        return result

    def _write_bpe(self, folder: Path, kind: TokenizerClass) -> dict[str, Any]:
        vocabulary = self._backend.get_vocab()
        for token in kind.required_tokens:
            vocabulary.setdefault(token, max(vocabulary.values()) + 1)
        write_json(folder / VOCABULARY, dict(sorted(vocabulary.items(), key=lambda item: item[1])))
        merges = "".join(f"{left} {right}\n" for left, right in self._stored["model"]["merges"])
        (folder / MERGES).write_text(merges, encoding="utf-8")
        # KerasHub's files have no place for how it splits and normalizes text.
        self._backend.save(str(folder / ORIGINAL), pretty=False)
        if kind.takes_start_and_end or not kind.start:  # The first forgets them, and the second takes none.
            start = self._tokenizer.start_token
            end = self._tokenizer.end_token if kind.takes_start_and_end else kind.end
            merges_header.write(folder, bos_token=start, eos_token=end)
        if kind.bpe_rules and not kind.bpe_rules.pattern:
            steps = (self._stored["pre_tokenizer"] or {}).get("pretokenizers", ())
            patterns = (step["pattern"].get("Regex") for step in steps if "pattern" in step)
            return {"split_pattern": next(patterns, r"[\s\S]+")}
        warn_if_split_differently(kind)
        config: dict[str, Any] = {
            "unsplittable_tokens": [token["content"] for token in self._stored["added_tokens"]]
        }
        if kind.takes_start_and_end:
            config |= {
                "bos_token": self._tokenizer.start_token or self._tokenizer.end_token,
                "eos_token": self._tokenizer.end_token,
            }
        return config
