"""All that a family's file provides."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_tune.families.common.hf import HfFamily
from tpu_tune.families.common.preset import KerasHubFamily
from tpu_tune.model.config import ModelConfig


class HfIds(NamedTuple):
    """Hugging Face's ids for the models in a series of presets, so that an adapter can name its base."""

    preset: str
    """The presets' name. Any `{size}` is a number, and `{instruct}` is "instruct_" or nothing."""
    stem: str
    """How the ids start, with the same `{size}`."""
    base_ending: str
    instruct_ending: str

    def of(self, name: str) -> str | None:
        """The id for the preset `name`, if it is of this series."""
        literal = self.preset.replace(".", r"\.")
        found = re.fullmatch(literal.format(size=r"(?P<size>[\d.]+)", instruct="(?P<it>instruct_)?"), name)
        if not found:
            return None
        ending = self.instruct_ending if found["it"] else self.base_ending
        return self.stem.format(size=found.groupdict().get("size")) + ending


@dataclass(frozen=True, kw_only=True)
class Family:
    hf: tuple[HfFamily, ...]
    keras_hub: tuple[KerasHubFamily, ...] = ()
    known_sizes: Mapping[str, ModelConfig] = field(default_factory=dict)
    """Common gated models, so that `plan` answers without credentials or a network.

    Each key is a pattern for presets' names and Hub ids, of base and instruction-tuned models alike. The
    configs hold what a step's cost depends on, and not the rotary or norm constants.
    """
    hf_ids: tuple[HfIds, ...] = ()
