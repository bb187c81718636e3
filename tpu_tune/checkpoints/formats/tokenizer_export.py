"""Writes a Hugging Face tokenizer as one of KerasHub's."""

import functools
import json
from pathlib import Path
from typing import Any

from tpu_tune.checkpoints.formats import sentencepieces
from tpu_tune.checkpoints.formats.tokenizer_classes import (
    ASSETS,
    CLASSES,
    MERGES,
    ORIGINAL,
    PROTO,
    VOCABULARY,
    TokenizerClass,
)
from tpu_tune.console.display import warn
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.presets.form import serialized
from tpu_tune.storage.files import write_json

_IMAGE_TOKENS = {"<img>", "<start_of_image>", "<end_of_image>"}


def warn_if_unsplit(kind: TokenizerClass) -> None:
    """No file of a preset can mend this. Only Tekken's class takes a pattern."""
    if kind.byte_pairs and kind.byte_pairs.pattern:
        warn(
            "KerasHub 0.32 does not split text into words as this model's tokenizer does, so runs of spaces "
            "and long numbers get other tokens there than in training. Give it token ids from transformers."
        )


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, proto_file: Path) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend
        self._stored = json.loads(self._backend.to_str())
        self._is_bpe = self._stored["model"]["type"] == "BPE" and '"ByteLevel"' in json.dumps(
            self._stored["decoder"]
        )
        self._proto: Any = None
        if not self._is_bpe:
            has_proto = proto_file.is_file()
            self._proto = (
                sentencepieces.read_proto(proto_file) if has_proto else sentencepieces.to_proto(self._backend)
            )
        self._tokens = (
            {piece.piece for piece in self._proto.pieces} if self._proto else set(self._backend.get_vocab())
        )

    @functools.cached_property
    def classes(self) -> list[str]:
        """Those of KerasHub's that can hold it.

        Llama 3's takes any start and end, and the rest can be added.
        """
        if not (self._is_bpe or self._proto):
            return []
        return [
            name
            for name, kind in CLASSES.items()
            if kind.is_bpe == self._is_bpe
            and (name == "Llama3Tokenizer" or self._tokens >= {kind.start or kind.end, kind.end, *kind.needs})
        ]

    def write(self, folder: Path, name: str) -> dict[str, Any]:
        """Writes it as the class `name`, and gives that tokenizer's config."""
        (folder / ASSETS).mkdir(parents=True)
        config: dict[str, Any] = {"proto": None}
        if self._is_bpe:
            config = self._write_bpe(folder, name)
        else:
            (folder / PROTO).write_bytes(self._proto.SerializeToString())
        if name == "Gemma3Tokenizer":
            config["has_vision_tokens"] = self._tokens >= _IMAGE_TOKENS
        write_json(folder / "tokenizer.json", result := serialized(name, config, "tokenizers"))
        return result

    def _write_bpe(self, folder: Path, name: str) -> dict[str, Any]:
        vocabulary = self._backend.get_vocab()
        for token in CLASSES[name].needs:
            vocabulary.setdefault(token, max(vocabulary.values()) + 1)
        write_json(folder / VOCABULARY, dict(sorted(vocabulary.items(), key=lambda item: item[1])))
        merges = "".join(f"{left} {right}\n" for left, right in self._stored["model"]["merges"])
        (folder / MERGES).write_text(merges, encoding="utf-8")
        # KerasHub's files have no place for how it splits and normalizes text.
        self._backend.save(str(folder / ORIGINAL), pretty=False)
        steps = (self._stored["pre_tokenizer"] or {}).get("pretokenizers", ())
        if name == "MistralTekkenTokenizer":
            return {
                "split_pattern": next(
                    (s["pattern"].get("Regex") for s in steps if "pattern" in s), r"[\s\S]+"
                )
            }
        warn_if_unsplit(CLASSES[name])
        config: dict[str, Any] = {
            "unsplittable_tokens": [token["content"] for token in self._stored["added_tokens"]]
        }
        if name == "Llama3Tokenizer":
            config |= {
                "bos_token": self._tokenizer.start_token or self._tokenizer.end_token,
                "eos_token": self._tokenizer.end_token,
            }
        return config
