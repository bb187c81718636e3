"""SentencePiece models to and from the `tokenizers` library's form, checked against SentencePiece itself."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2

from tpu_tune.data.tokenization.tokenizer import import_transformers
from tpu_tune.errors import UserError

_Proto: Any = sentencepiece_model_pb2.ModelProto
_PROBES = (
    "The quick brown fox.",
    "two  spaces,\ta tab\n\nand lines ",
    "12345 naïve 東京 🙂",
    "def f(x):\n    return x",
)


def read_proto(file: Path) -> Any:
    try:
        sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes())
        return _Proto.FromString(file.read_bytes())
    except (OSError, RuntimeError):
        raise UserError(f"{file} is not a whole SentencePiece model. Download or copy it again.") from None


def to_tokenizer(proto: Any) -> tokenizers.Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tokenizer.model").write_bytes(proto.SerializeToString())
        # Without the Nones, it would add the tokens that the proto's header names.
        loaded = import_transformers().TokenizersBackend.from_pretrained(
            folder, bos_token=None, eos_token=None
        )
    tokenizer = loaded.backend_tokenizer
    if proto.trainer_spec.model_type == proto.trainer_spec.WORD:
        vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
        tokenizer.model = tokenizers.models.WordLevel(vocabulary, proto.trainer_spec.unk_piece)
        words = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
            [*filter(None, [tokenizer.pre_tokenizer]), words]
        )
    return tokenizer


def to_proto(tokenizer: tokenizers.Tokenizer) -> Any | None:
    """Rebuilds the proto behind a converted BPE tokenizer, since transformers 5 saves none.

    A merge's rank becomes its score. None if SentencePiece cannot give the same ids.
    """
    model = json.loads(tokenizer.to_str())["model"]
    if model["type"] != "BPE" or not model["byte_fallback"]:
        return None
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    proto = _Proto()
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    proto.normalizer_spec.remove_extra_whitespaces = False
    proto.normalizer_spec.add_dummy_prefix = (
        tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith("▁")
    )
    kinds = _Proto.SentencePiece
    for token, _ in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if token == (model["unk_token"] or "<unk>"):
            kind = kinds.UNKNOWN
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):
            kind = kinds.BYTE
        elif token in added:
            kind = kinds.USER_DEFINED
        else:
            kind = kinds.NORMAL
        proto.pieces.add(piece=token, score=-ranks.get(token, len(model["merges"])), type=kind)
    return proto if agree(proto, tokenizer) else None


def agree(proto: Any, tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether SentencePiece and `tokenizer` give the same ids for a few texts."""
    try:
        processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    except RuntimeError:
        return False
    probes = list(_PROBES)
    if proto.trainer_spec.model_type == proto.trainer_spec.WORD:  # It has no ids for other words.
        words = [piece.piece.lstrip("▁") for piece in proto.pieces if piece.type == piece.NORMAL]
        probes = [" ".join(filter(None, words[:100]))]
    encodings = tokenizer.encode_batch(probes, add_special_tokens=False)
    return processor.encode(probes) == [encoding.ids for encoding in encodings]
