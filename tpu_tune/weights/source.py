"""A pretrained model in Hugging Face's format, in a folder or on the Hub.

Opening one reads only its config. The tokenizer and the weights are fetched when first used.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpu_tune import families
from tpu_tune.data.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.families.family import from_hf
from tpu_tune.files import read_json, user_path
from tpu_tune.model.spec import EMBEDDINGS, Weight, weights
from tpu_tune.weights import hub
from tpu_tune.weights.banks import ScatteredBank
from tpu_tune.weights.tensor_files import INDEX, SINGLE, Tensor, list_tensors

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_COMPANIONS = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
)


class Source:
    def __init__(self, name: str, revision: str | None = None) -> None:
        path = user_path(name)
        if path.is_dir():
            self.folder, self.revision = path.resolve(), None
            self.name = str(self.folder)
            if not (path / "config.json").is_file():
                raise UserError(f"{name} has no config.json. Give a model's folder or a run's folder.")
        elif path.exists() or name.startswith(("/", ".", "~")):
            raise UserError(
                f"The model folder {name} does not exist. Give the folder that holds config.json."
            )
        else:
            self.folder = hub.fetch_config(name, revision).parent
            self.name, self.revision = name, self.folder.name
        self.config = read_json(self.folder / "config.json")
        self.family, self.spec = families.recognize(self.config, self.name)

    @functools.cached_property
    def companions(self) -> list[Path]:
        """The tokenizer's files and the generation config."""
        self._fetch(_COMPANIONS)
        return [self.folder / name for name in _COMPANIONS if (self.folder / name).is_file()]

    def tokenizer(self, chat: bool | None) -> Tokenizer:
        if not any(file.name in _VOCABULARIES for file in self.companions):
            raise UserError(f"{self.name} has no tokenizer.json. Add its tokenizer, or give input_ids.")
        return Tokenizer(self.folder, self.end_ids, self.spec.vocab, chat)

    @property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path in self.companions else {}

    @property
    def end_ids(self) -> list[int]:
        ids = self.generation_config.get("eos_token_id", self.config.get("eos_token_id"))
        return [i for i in (ids if isinstance(ids, list) else [ids]) if type(i) is int]

    @property
    def dtype(self) -> str:
        """The type that the weights are stored in."""
        return self.tensors[self._embeddings].dtype.name

    def read(self, weight: Weight) -> Iterator[Any]:
        """The weight of each block in turn, or the one array of a weight that is not stacked."""
        for block in self._blocks(weight):
            tensors = [self.tensors[name] for name in self.family.tensor_names(weight, block)]
            if self.family.stores_apart(weight):
                yield ScatteredBank(tensors)
                continue
            array, sharers = tensors[0].map(), self.family.sharers(weight)
            if len(sharers) > 1:
                array = np.split(array, len(sharers), axis=1)[sharers.index(weight.path)]
            yield from_hf(weight, array)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The stored tensors, checked against the config."""
        found = {name: tensor for file in self._weight_files() for name, tensor in list_tensors(file).items()}
        table = weights(self.spec)
        wanted = {
            name: self.family.tensor_shape(w)
            for w in table.values()
            for block in self._blocks(w)
            for name in self.family.tensor_names(w, block)
        }
        fix = "The weights and config.json do not belong together; get both from one source."
        for name, shape in wanted.items():
            if name not in found:
                raise UserError(f"{self.name} lacks the tensor {name}. {fix}")
            if found[name].shape != shape:
                raise UserError(
                    f"{found[name].file}: {name} has shape {found[name].shape}, not {shape}. {fix}"
                )
        for name in found.keys() - wanted.keys():
            # Old files store the rotary frequencies, and some store a tied head a second time.
            if not name.endswith("rotary_emb.inv_freq") and not (
                name == "lm_head.weight" and np.array_equal(found[name].map(), found[self._embeddings].map())
            ):
                raise UserError(f"{found[name].file} holds {name}, which the model would not use. {fix}")
        return found

    def _weight_files(self) -> list[Path]:
        self._fetch([SINGLE, INDEX])
        if (self.folder / SINGLE).is_file():
            return [self.folder / SINGLE]
        if not (self.folder / INDEX).is_file():
            raise UserError(
                f"{self.name} has no {SINGLE}. tpu-tune never opens pickles such as pytorch_model.bin: if "
                "you trust one, load it in transformers and write it again with save_pretrained."
            )
        weight_map = read_json(self.folder / INDEX).get("weight_map")
        names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
        if not names or any(Path(name).name != name or not name.endswith(".safetensors") for name in names):
            raise UserError(f"{self.folder / INDEX} must map tensors to safetensors files in its own folder.")
        self._fetch(names)
        return [self.folder / name for name in names]

    def _fetch(self, names: Sequence[str]) -> None:
        if self.revision:
            hub.fetch(self.name, self.revision, names)

    def _blocks(self, weight: Weight) -> range:
        return range(self.spec.layers if weight.stacked else 1)

    @property
    def _embeddings(self) -> str:
        return self.family.tensor_names(weights(self.spec)[EMBEDDINGS], 0)[0]
