"""What each of KerasHub's tokenizer classes fixes in its code, and so leaves out of a preset's files."""

from typing import NamedTuple

ASSETS = "assets/tokenizer"
PROTO, VOCABULARY, MERGES = (
    f"{ASSETS}/{name}" for name in ("vocabulary.spm", "vocabulary.json", "merges.txt")
)

UNSPLIT = (
    "KerasHub 0.32 runs BPE without first splitting the text into words, so runs of spaces and long numbers "
    "get other tokens there than in transformers"
)


class TokenizerClass(NamedTuple):
    is_bpe: bool
    start: str | None
    end: str
    template: str
    """The family's chat format."""
    needs: tuple[str, ...] = ()
    """Further tokens without which KerasHub refuses a vocabulary."""

    @property
    def assets(self) -> tuple[str, ...]:
        return (VOCABULARY, MERGES) if self.is_bpe else (PROTO,)


_GEMMA = TokenizerClass(False, "<bos>", "<eos>", "gemma", ("<pad>",))
_MISTRAL = TokenizerClass(False, "<s>", "</s>", "mistral")
_QWEN3 = TokenizerClass(True, None, "<|im_end|>", "chatml", ("<|endoftext|>",))
CLASSES = {
    "GemmaTokenizer": _GEMMA,
    "Gemma3Tokenizer": _GEMMA,
    "LlamaTokenizer": _MISTRAL._replace(template="llama2"),
    "Llama3Tokenizer": TokenizerClass(
        True,
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "llama3",
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "MistralTokenizer": _MISTRAL,
    "MistralTekkenTokenizer": _MISTRAL._replace(is_bpe=True),
    "MixtralTokenizer": _MISTRAL,
    "QwenTokenizer": TokenizerClass(True, None, "<|endoftext|>", "chatml"),
    "Qwen3Tokenizer": _QWEN3,
    "Qwen3MoeTokenizer": _QWEN3,
}
