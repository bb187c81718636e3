"""Turns a preset's tokenizer into Hugging Face's files, which give the ids of the model's pre-training."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from tpu_tune import families
from tpu_tune.checkpoints.formats import merges_header, sentencepieces
from tpu_tune.data.chat import templates
from tpu_tune.errors import UserError
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.tokenizer_class import (
    MERGES,
    ORIGINAL,
    PROTO,
    VOCABULARY,
    BpeRules,
    TokenizerClass,
)
from tpu_tune.storage.files import read_json, write_json

_CONTROL_TOKEN = re.compile(r"<\|\w+\|>", re.ASCII)


def read_class(preset: Path) -> tuple[TokenizerClass, ConfigReader]:
    """The class of a preset's tokenizer, with the preset's own start and end tokens, and its config."""
    file = preset / "tokenizer.json"
    stored = ConfigReader(read_json(file), str(file))
    if (name := str(stored.get("class_name"))) not in families.TOKENIZER_CLASSES:
        stored.refuse("class_name", f"tpu-tune knows {', '.join(families.TOKENIZER_CLASSES)}")
    config, usual = stored.part("config"), families.TOKENIZER_CLASSES[name]
    noted = merges_header.read(preset)
    start = config.get("bos_token", noted.get("bos_token", usual.start))
    end = config.get("eos_token", noted.get("eos_token", usual.end))
    return usual._replace(start=start, end=end), config


def convert(preset: Path, folder: Path, with_template: bool, switches: Sequence[str] = ()) -> None:
    """Writes the files to `folder`.

    `with_template` adds the family's chat template, if the vocabulary has its markers. Its variables
    `switches` are then set to true.
    """
    kind, config = read_class(preset)
    markers = templates.markers(kind.template)
    markers_can_be_special = True
    if original := merges_header.original(preset):
        tokenizer = _original(original, preset / (ORIGINAL if (preset / ORIGINAL).is_file() else MERGES))
    elif kind.bpe_rules:
        tokenizer = _bpe(preset, config, kind.bpe_rules)
    else:
        proto = sentencepieces.read_proto(preset / PROTO)
        tokenizer = _sentencepiece(proto, preset / PROTO)
        shutil.copyfile(preset / PROTO, folder / "tokenizer.model")
        # With a dummy prefix, the text after a special token would gain a space.
        markers_can_be_special = not proto.normalizer_spec.add_dummy_prefix
    start_and_end = [token for token in (kind.start, kind.end) if token]
    for token in start_and_end:
        if tokenizer.token_to_id(token) is None:
            raise UserError(f"The vocabulary in {preset} lacks {token}, which its tokenizer's class needs.")
    known = [marker for marker in markers if tokenizer.token_to_id(marker) is not None]
    tokenizer.add_special_tokens(start_and_end + known if markers_can_be_special else start_and_end)
    ids = _write_tokenizer(folder, tokenizer, kind, adds_start=bool(kind.start) and _adds_start(preset))
    if (template := merges_header.chat_template(preset)) is not None:
        (folder / templates.FILE).write_text(template, encoding="utf-8")
    elif with_template and (known == markers or kind.template in templates.PLAIN_MARKERS):
        variables = dict.fromkeys(switches, "true")
        if kind.template == "mistral" and known == markers:
            variables["gap"] = "''"
        start = "".join(f"{{%- set {name} = {value} -%}}\n" for name, value in variables.items())
        (folder / templates.FILE).write_text(start + templates.shipped(kind.template), encoding="utf-8")
        if ends := [tokenizer.token_to_id(marker) for marker in known if marker in templates.TURN_ENDS]:
            ids["eos_token_id"] = list(dict.fromkeys([ids["eos_token_id"], *ends]))
    write_json(folder / "generation_config.json", ids)


def _write_tokenizer(
    folder: Path, tokenizer: tokenizers.Tokenizer, kind: TokenizerClass, adds_start: bool
) -> dict[str, Any]:
    """Writes tokenizer.json and tokenizer_config.json, and gives the ids for generation_config.json."""
    if kind.start and adds_start:
        start = [(kind.start, tokenizer.token_to_id(kind.start))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            [kind.start, "$A"], special_tokens=start
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    pad = next((token for token in ("<pad>", "<|endoftext|>") if token in kind.required_tokens), kind.end)
    names = {"bos_token": kind.start, "eos_token": kind.end, "pad_token": pad}
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **names}
    config |= {"add_bos_token": adds_start, "add_eos_token": False}  # Ollama reads nothing else.
    for media in kind.media_tokens:
        if all(tokenizer.token_to_id(token) for token in media.tokens.values()):
            config |= media.tokens
    write_json(folder / "tokenizer_config.json", config)
    return {f"{name}_id": tokenizer.token_to_id(token) for name, token in names.items() if token}


def _adds_start(preset: Path) -> bool:
    file = preset / "preprocessor.json"
    if not file.is_file():
        return True
    return ConfigReader(read_json(file), str(file)).part("config").switch("add_start_token", True)


def _sentencepiece(proto: Any, file: Path) -> tokenizers.Tokenizer:
    tokenizer = sentencepieces.to_tokenizer(proto)
    if not sentencepieces.agree(proto, tokenizer):
        raise UserError(
            f"{file} has options that transformers lacks, so text would get other ids than in pre-training. "
            "Use the model's Hugging Face id, or give input_ids to a copy of the preset without its "
            "tokenizer.json."
        )
    return tokenizer


def _original(text: str, file: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise UserError(f"{file} is no tokenizer: {error}. Download or copy it again.") from None


def _bpe(preset: Path, config: ConfigReader, rules: BpeRules) -> tokenizers.Tokenizer:
    vocabulary = read_json(preset / VOCABULARY)
    merges: Any = merges_header.merges(preset)
    pattern = config.get("split_pattern") or rules.pattern
    if not pattern:
        config.refuse("split_pattern", "this class of tokenizer needs one")
    try:
        model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=rules.ignore_merges)
        into_words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise UserError(
            f"{preset / VOCABULARY} and {preset / MERGES} make no tokenizer: {error}. Download or copy them "
            "again."
        ) from None
    tokenizer = tokenizers.Tokenizer(model)
    steps: list[Any] = [normalizers.NFC()] if rules.normalizes_nfc else []
    if config.switch("add_prefix_space", False):
        steps.append(normalizers.Prepend(" "))
    if steps:
        tokenizer.normalizer = normalizers.Sequence(steps)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([into_words, as_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(_added_tokens(vocabulary, config, rules))
    return tokenizer


def _added_tokens(
    vocabulary: dict[str, int], config: ConfigReader, rules: BpeRules
) -> list[tokenizers.AddedToken]:
    """A preset keeps them among its other tokens, and may list only those that KerasHub needs."""
    listed = {*(config.get("unsplittable_tokens") or ()), *rules.plain_tokens}
    return [
        tokenizers.AddedToken(token, special=token not in rules.plain_tokens, normalized=False)
        for token in vocabulary
        if token in listed or _CONTROL_TOKEN.fullmatch(token)
    ]
