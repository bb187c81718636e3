"""Tokens that a run or an adapter adds to a tokenizer, in the form of tokenizer.json's `added_tokens`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tpu_tune.errors import UserError
from tpu_tune.storage.files import read_json, write_json

Entry = dict[str, Any]
"""A token's `id`, its `content`, and the `_FLAGS` that say how it is matched."""

FILES = ("tokenizer.json", "tokenizer_config.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def entry(content: str, token_id: int, is_special: bool) -> Entry:
    """A token that is matched wherever the raw text spells it."""
    return {"id": token_id, "content": content, **dict.fromkeys(_FLAGS, False), "special": is_special}


def numbered(backend: tokenizers.Tokenizer, contents: Iterable[str]) -> dict[str, int]:
    """The id that each would have if they were added in this order. One that exists keeps its own."""
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    contents = list(contents)
    copy.add_tokens([content for content in contents if copy.token_to_id(content) is None])
    ids = copy.get_vocab()
    return {content: ids[content] for content in contents}


def add_to(backend: tokenizers.Tokenizer, entries: Sequence[Entry]) -> None:
    """Changes `backend`. A token that it matches already stays as it is."""
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    new = sorted((token for token in entries if token["content"] not in present), key=lambda t: t["id"])
    if new:
        backend.add_tokens([tokenizers.AddedToken(token["content"], **_flags(token)) for token in new])
    for token in entries:
        if backend.token_to_id(token["content"]) != token["id"]:
            raise UserError(
                f"The added token {token['content']!r} was trained with the id {token['id']}, but the base "
                f"model's tokenizer gives it {backend.token_to_id(token['content'])}. Use the base model "
                "that it was added to."
            )


def read(files: Iterable[Path]) -> list[Entry]:
    """The added tokens that a tokenizer's `files` list."""
    found: dict[int, Entry] = {}
    for file in (file for file in files if file.name in FILES):
        stored = read_json(file)
        try:
            listed = [*(stored.get("added_tokens") or [])]
            listed += [
                token | {"id": key} for key, token in (stored.get("added_tokens_decoder") or {}).items()
            ]
            for token in listed:
                token_id = int(token["id"])
                found[token_id] = {"id": token_id, "content": str(token["content"]), **_flags(token)}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError(f"The added tokens in {file} are damaged. Save the tokenizer again.") from None
    return [found[token_id] for token_id in sorted(found)]


def write(folder: Path, backend: tokenizers.Tokenizer, entries: Sequence[Entry]) -> None:
    """Adds them to every list of added tokens in a copy of the tokenizer's files. `backend` has them."""
    vocabulary, config, for_slow = (folder / name for name in (*FILES, "added_tokens.json"))
    if not vocabulary.is_file():
        backend.save(str(vocabulary))
    matched = backend.get_added_tokens_decoder()
    every = {
        token_id: {"content": token.content, **{flag: getattr(token, flag) for flag in _FLAGS}}
        for token_id, token in sorted(matched.items())
    }
    listed = [{"id": token_id, **token} for token_id, token in every.items()]
    write_json(vocabulary, read_json(vocabulary) | {"added_tokens": listed})
    if config.is_file() and "added_tokens_decoder" in read_json(config):
        by_id = {str(token_id): token for token_id, token in every.items()}
        write_json(config, read_json(config) | {"added_tokens_decoder": by_id})
    if for_slow.is_file() or (folder / "tokenizer.model").is_file():
        ids = read_json(for_slow) if for_slow.is_file() else {}
        write_json(for_slow, ids | {token["content"]: token["id"] for token in entries})


def _flags(token: Entry) -> dict[str, bool]:
    return {flag: bool(token.get(flag)) for flag in _FLAGS}
