"""A model that is a KerasHub preset."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from tpu_tune import families
from tpu_tune.checkpoints.formats import h5_files, merges_header, tokenizer_import
from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor
from tpu_tune.checkpoints.sources.location import Location
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.console.display import warn
from tpu_tune.data.chat import templates
from tpu_tune.errors import UserError
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.hf import HfFamily
from tpu_tune.families.common.tokenizer_class import ORIGINAL
from tpu_tune.families.common.towers import TensorPair
from tpu_tune.storage.files import read_json
from tpu_tune.storage.folders import cached

CONVERTERS = ("image_converter", "audio_converter", "video_converter")
"""The parts of a preprocessor that a preset also holds in files of their own."""

_INSTRUCTION_TUNED = re.compile(r"instruct|[_-](it|chat)\b|^qwen(3|_agent)_(?!.*_base\b)|magistral", re.I)


class PresetSource(Source):
    def __init__(self, location: Location, config: dict[str, Any], config_location: Location) -> None:
        super().__init__(location, config, config_location)
        self.family, self.model_config, self.dropouts = families.recognize_preset(config, self.name)
        self.storage = self.family.storage(self.model_config)
        self.towers = self.family.towers_of(config, self.name)
        # A preset holds no chat template, and only its name tells whether it was tuned for chats.
        self._label = next(part for part in reversed(self.name.split("/")) if not part.isdecimal())
        self._is_instruct = bool(_INSTRUCTION_TUNED.search(self._label))

    def as_hf(self) -> tuple[HfFamily, dict[str, Any]]:
        kinds = (self.towers.MODEL_TYPE,) if self.towers else self.family.model_types
        try:
            family, config = families.describe(self.model_config, kinds)
        except UserError as error:
            raise UserError(f"{error} Use --format keras-hub.") from None
        config |= {
            f"{name}_token_id": self.generation_config.get(f"{name}_token_id")
            for name in ("bos", "eos", "pad")
        }
        return family, self.towers.in_hf_config(config, self._token_id) if self.towers else config

    def hf_processor_files(self) -> dict[str, dict[str, Any]]:
        """How transformers prepares the inputs of the model's towers, by the name of each file."""
        if not self.towers:
            return {}
        return self.towers.hf_processor_files(self.optional_config("preprocessor.json").part("config"))

    @functools.cached_property
    def tokenizer_files(self) -> list[Path]:
        """As the preset has them, with those of its preprocessor."""
        files = self.config_location.files(["tokenizer.json"])
        if not files:
            return []
        kind, _ = tokenizer_import.read_class(self.config_location.folder)
        files += self.config_location.required(kind.assets)
        optional = ["preprocessor.json", *(f"{name}.json" for name in CONVERTERS), templates.FILE, ORIGINAL]
        return files + self.config_location.files(optional)

    @functools.cached_property
    def hf_tokenizer_files(self) -> list[Path]:
        if not self.tokenizer_files:
            return []
        folder = self.config_location.folder
        if not (self._is_instruct or merges_header.chat_template(folder) is not None):
            self.chat = False
        # A model that is known to be a base never learnt its family's markers, and gets the plain template.
        with_template = self._is_instruct or not families.official_preset(self.name)
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in self.tokenizer_files)).hexdigest()
        switches = self.family.template_switches(self.model_config, self._label)
        convert = functools.partial(
            tokenizer_import.convert, folder, with_template=with_template, switches=switches
        )
        return sorted(
            cached("tokenizers", "-".join(("3", digest, f"{with_template:d}", *switches)), convert).iterdir()
        )

    def untuned_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, pair in self._tower_pairs.items():
            if name not in self.tensors:
                raise UserError(f"{self.name} lacks the tensor {name}. Download or copy the preset again.")
            yield pair.hf, pair.to_hf(self.tensors[name].map())

    def _list_tensors(self) -> dict[str, MappedTensor]:
        for caveat in filter(None, [self.family.caveat(self.model_config), self._task_caveat()]):
            warn(
                f"KerasHub 0.32 {caveat}. tpu-tune follows the config, so its logits differ from KerasHub's."
            )
        files = self.location.weight_files(h5_files.SINGLE, h5_files.INDEX)
        return {name: tensor for file in files for name, tensor in h5_files.list_tensors(file).items()}

    def _task_caveat(self) -> str | None:
        if not (self.family.task_caveat and (files := self.location.files(["task.json"]))):
            return None
        task = ConfigReader(read_json(files[0]), f"task.json of {self.name}")
        return self.family.task_caveat(task.part("config"), self.model_config)

    def _may_be_unused(self, name: str) -> bool:
        if name in self._tower_pairs or "seed_generator" in name:
            return True
        return name in self.family.unread_variables(self.model_config)

    @functools.cached_property
    def _tower_pairs(self) -> dict[str, TensorPair]:
        return {pair.keras: pair for pair in self.towers.tensor_pairs()} if self.towers else {}

    @functools.cached_property
    def _vocabulary(self) -> tokenizers.Tokenizer | None:
        files = (file for file in self.hf_tokenizer_files if file.name == "tokenizer.json")
        return next((tokenizers.Tokenizer.from_file(str(file)) for file in files), None)

    def _token_id(self, token: str) -> int | None:
        return self._vocabulary.token_to_id(token) if self._vocabulary else None
