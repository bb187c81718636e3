"""What a family provides: its Hugging Face config in both directions, and its weights' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tpu_tune.families.config import Config
from tpu_tune.families.storage import Groups, Stored, stored_tensors
from tpu_tune.model.config import ModelConfig, Weight


@dataclass(frozen=True)
class Family:
    architecture: str
    read_spec: Callable[[Config], ModelConfig]
    write_config: Callable[[ModelConfig], dict[str, Any]]
    """Need not check that the family can hold the spec: `families.describe` reads the result back."""
    modules: Mapping[str, str]
    """Hugging Face's module for each of our layers or paths. `{}` is the block's number.

    With `{expert}`, each expert has a tensor of its own. Layers with the same module share one tensor.
    """
    experts_module: str = ""
    """What a block calls its experts once transformers has loaded them, which is what PEFT sees."""
    carried: tuple[str, ...] = ()
    """How the names start of tensors that are not tuned, and go to an export as they are."""
    loaded_as: tuple[str, str] = ("", "")
    """The start of the modules' names in files, and what transformers makes of it."""

    def module(self, weight: Weight) -> str:
        return self.modules.get(weight.path) or self.modules[weight.layer]

    def storage(self, model_config: ModelConfig) -> list[Stored]:
        def name(weight: Weight) -> str:
            return f"{self.module(weight)}.{'bias' if weight.name == 'bias' else 'weight'}"

        return stored_tensors(model_config, name, torch_groups)


def torch_groups(weight: Weight) -> Groups:
    """A torch Linear is (outputs, inputs), and an Embedding has our order."""
    if weight.name == "embeddings":
        return tuple((dim,) for dim in weight.dims)
    return tuple(dims for dims in (weight.dims[: weight.is_bank], weight.outputs, weight.inputs) if dims)
