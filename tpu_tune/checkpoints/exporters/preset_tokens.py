"""Gives a KerasHub preset the tokens that a run added, and the size and tying of its tables."""

from pathlib import Path
from typing import Any

import sentencepiece

from tpu_tune import families
from tpu_tune.checkpoints.formats import sentencepieces
from tpu_tune.checkpoints.formats.tokenizer_import import read_class
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.families.common.tokenizer_class import ORIGINAL, PROTO, VOCABULARY
from tpu_tune.model.config import ModelConfig
from tpu_tune.storage.files import read_json, write_json

_FIX = "Use --format hf or --format peft."


def with_tables(config: dict[str, Any], old: ModelConfig, new: ModelConfig) -> dict[str, Any]:
    """The config.json of a preset that held `old`, for `new`."""
    config = config | {"config": config["config"] | {"vocabulary_size": new.vocab}}
    if old.tied_head == new.tied_head:
        return config
    family, _, _ = families.recognize_preset(config, config["class_name"])
    if "tie_word_embeddings" not in family.write_config(new):
        raise UserError(f"The run has untied its head, which a {config['class_name']} cannot hold. {_FIX}")
    config["config"]["tie_word_embeddings"] = False
    return config


def add_tokens(folder: Path, tokenizer: Tokenizer) -> None:
    """Changes the tokenizer of the preset in `folder`, if it has one."""
    added = {token["content"]: token["id"] for token in tokenizer.prompting.added_tokens or []}
    if not (added and (folder / "tokenizer.json").is_file()):
        return
    rules = read_class(folder)[0].bpe_rules
    if not rules:
        _add_pieces(folder / PROTO, tokenizer, added)
    elif rules.pattern:
        _add_unsplittable(folder, tokenizer, added)
    else:
        raise UserError(f"KerasHub's tokenizer for this model takes no added tokens. {_FIX}")


def _add_unsplittable(folder: Path, tokenizer: Tokenizer, added: dict[str, int]) -> None:
    write_json(folder / VOCABULARY, read_json(folder / VOCABULARY) | added)
    tokenizer.backend.save(str(folder / ORIGINAL), pretty=False)
    stored = read_json(folder / "tokenizer.json")
    unsplittable = [*(stored["config"].get("unsplittable_tokens") or ()), *added]
    stored["config"]["unsplittable_tokens"] = list(dict.fromkeys(unsplittable))
    write_json(folder / "tokenizer.json", stored)
    if (file := folder / "preprocessor.json").is_file():
        preprocessor = read_json(file)
        write_json(file, preprocessor | {"config": preprocessor["config"] | {"tokenizer": stored}})


def _add_pieces(file: Path, tokenizer: Tokenizer, added: dict[str, int]) -> None:
    proto = sentencepieces.read_proto(file)
    for token_id in range(len(proto.pieces), max(added.values()) + 1):
        piece = proto.pieces.add(piece=tokenizer.backend.id_to_token(token_id))
        piece.type = piece.USER_DEFINED
    for token, token_id in added.items():
        piece = proto.pieces[token_id]
        piece.piece, piece.type = token.replace(" ", "▁"), piece.USER_DEFINED
    processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    for token in added:
        text = f"a{token}b {token} c"
        if processor.encode(text) != tokenizer.encode(text):
            raise UserError(
                f"KerasHub's SentencePiece tokenizer would give the text around {token!r} other ids than in "
                f"training. {_FIX}"
            )
    file.write_bytes(proto.SerializeToString())
