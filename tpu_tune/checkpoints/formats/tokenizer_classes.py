"""KerasHub's tokenizer classes, and what each implies that a preset's files do not say."""

from typing import NamedTuple

ASSETS = "assets/tokenizer"
PROTO, VOCABULARY, MERGES = (
    f"{ASSETS}/{name}" for name in ("vocabulary.spm", "vocabulary.json", "merges.txt")
)

ORIGINAL = f"{ASSETS}/original.json"
"""The Hugging Face tokenizer that one of our exports was made from. KerasHub ignores it."""

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


class BpeRules(NamedTuple):
    """How a family's original tokenizer prepares text for its merges."""

    pattern: str | None
    """Matches a word. Tekken's is in the preset."""
    normalizes_nfc: bool = False
    ignore_merges: bool = False
    """Whether a word in the vocabulary is one token even if no merges lead to it, as in tiktoken."""
    plain_tokens: tuple[str, ...] = ()
    """Added tokens that are not special: they are text that a chat may hold."""


_LLAMA3_RULES = BpeRules(_WORDS % r"\p{N}{1,3}", ignore_merges=True)
_TEKKEN_RULES = BpeRules(None, ignore_merges=True)
_QWEN_RULES = BpeRules(
    _WORDS % r"\p{N}",
    normalizes_nfc=True,
    plain_tokens=(
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
        *(
            "<|fim_prefix|>",
            "<|fim_middle|>",
            "<|fim_suffix|>",
            "<|fim_pad|>",
            "<|repo_name|>",
            "<|file_sep|>",
        ),
    ),
)


class TokenizerClass(NamedTuple):
    bpe_rules: BpeRules | None
    """None for SentencePiece."""
    start: str | None
    end: str
    template: str
    """The family's chat format."""
    required_tokens: tuple[str, ...] = ()
    """Further tokens without which KerasHub refuses a vocabulary."""

    @property
    def is_bpe(self) -> bool:
        return self.bpe_rules is not None

    @property
    def assets(self) -> tuple[str, ...]:
        return (VOCABULARY, MERGES) if self.is_bpe else (PROTO,)


_GEMMA = TokenizerClass(None, "<bos>", "<eos>", "gemma", ("<pad>",))
_MISTRAL = TokenizerClass(None, "<s>", "</s>", "mistral")
_QWEN3 = TokenizerClass(_QWEN_RULES, None, "<|im_end|>", "chatml", ("<|endoftext|>",))
CLASSES = {
    "GemmaTokenizer": _GEMMA,
    "Gemma3Tokenizer": _GEMMA,
    "LlamaTokenizer": _MISTRAL._replace(template="llama2"),
    "Llama3Tokenizer": TokenizerClass(
        _LLAMA3_RULES,
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "llama3",
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "MistralTokenizer": _MISTRAL,
    "MistralTekkenTokenizer": _MISTRAL._replace(bpe_rules=_TEKKEN_RULES),
    "MixtralTokenizer": _MISTRAL,
    "QwenTokenizer": TokenizerClass(_QWEN_RULES, None, "<|endoftext|>", "chatml"),
    "Qwen3Tokenizer": _QWEN3,
    "Qwen3MoeTokenizer": _QWEN3,
}
