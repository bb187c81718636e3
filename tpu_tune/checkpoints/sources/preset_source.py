"""A model that is a KerasHub preset."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpu_tune import families
from tpu_tune.checkpoints.formats import h5_files, merges_header, tokenizer_import
from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor
from tpu_tune.checkpoints.sources.location import Location
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.console.display import warn
from tpu_tune.data.chat import templates
from tpu_tune.errors import UserError
from tpu_tune.families.common.hf import HfFamily
from tpu_tune.families.common.tokenizer_class import ORIGINAL
from tpu_tune.storage.folders import cached

_INSTRUCTION_TUNED = re.compile(r"instruct|[_-](it|chat)\b|^qwen3_|magistral", re.I)


class PresetSource(Source):
    def __init__(self, location: Location, config: dict[str, Any], config_location: Location) -> None:
        super().__init__(location, config, config_location)
        self.family, self.model_config, self.dropouts = families.recognize_preset(config, self.name)
        self.storage = self.family.storage(self.model_config)
        self.vision_tower = self.family.vision_tower(config, self.name)
        # A preset holds no chat template, and only its name tells whether it was tuned for chats.
        label = next(part for part in reversed(self.name.split("/")) if not part.isdecimal())
        self._is_instruct = bool(_INSTRUCTION_TUNED.search(label))

    def as_hf(self) -> tuple[HfFamily, dict[str, Any]]:
        kinds = (self.vision_tower.MODEL_TYPE,) if self.vision_tower else self.family.model_types
        try:
            family, config = families.describe(self.model_config, kinds)
        except UserError as error:
            raise UserError(f"{error} Use --format keras-hub.") from None
        config |= {
            f"{name}_token_id": self.generation_config.get(f"{name}_token_id")
            for name in ("bos", "eos", "pad")
        }
        return family, config | (self.vision_tower.hf_fields() if self.vision_tower else {})

    @functools.cached_property
    def tokenizer_files(self) -> list[Path]:
        """As the preset has them, with those of its preprocessor."""
        files = self.config_location.files(["tokenizer.json"])
        if not files:
            return []
        kind, _ = tokenizer_import.read_class(self.config_location.folder)
        files += self.config_location.required(kind.assets)
        optional = ["preprocessor.json", "image_converter.json", templates.FILE, ORIGINAL]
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
        convert = functools.partial(tokenizer_import.convert, folder, with_template=with_template)
        return sorted(cached("tokenizers", f"3-{digest}-{with_template:d}", convert).iterdir())

    def untuned_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        if not self.vision_tower:
            return
        for keras, hf, axes in self.vision_tower.tensor_pairs():
            if keras not in self.tensors:
                raise UserError(f"{self.name} lacks the tensor {keras}. Download or copy the preset again.")
            tensor = self.tensors[keras].map()
            yield hf, tensor.transpose(axes) if axes else tensor

    def _list_tensors(self) -> dict[str, MappedTensor]:
        if caveat := self.family.caveat(self.model_config):
            warn(
                f"KerasHub 0.32 {caveat}. tpu-tune follows the config, so its logits differ from KerasHub's."
            )
        files = self.location.weight_files(h5_files.SINGLE, h5_files.INDEX)
        return {name: tensor for file in files for name, tensor in h5_files.list_tensors(file).items()}

    def _may_be_unused(self, name: str) -> bool:
        if self.vision_tower and name.startswith(self.vision_tower.GROUP):
            return True
        return "seed_generator" in name
