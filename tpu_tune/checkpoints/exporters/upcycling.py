"""Makes a larger model from another: wider by experts, or deeper by repeating blocks."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tpu_tune import families
from tpu_tune.checkpoints.exporters.hf_export import Read
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.errors import UserError
from tpu_tune.families.config import layer_types
from tpu_tune.families.family import Family
from tpu_tune.model.config import ROUTER, ModelConfig, Weight, weights
from tpu_tune.moe.experts import Experts

_KEPT = ("bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype", "dtype")


class Grown(NamedTuple):
    form: tuple[Family, dict[str, Any]]
    model_config: ModelConfig
    read: Read


def with_experts(source: Source, read: Read, experts: Experts, seed: int) -> Grown:
    """Every expert starts as a copy of the feed-forward. A token's expert weights add up to 1, so whichever
    experts the new, random router picks, the logits are what they were. Training then tells the copies apart.
    """
    dense = source.model_config
    if dense.experts:
        raise UserError("This model has experts already. Give a dense model.")
    if dense.ffw_bias:
        raise UserError(
            "This model's feed-forward has biases, which no family of experts can hold. Choose another."
        )
    model_config = dataclasses.replace(dense, experts=experts, norm_offset=0.0)
    family, config = families.describe(model_config, ("mixtral", "granitemoe", "qwen3_moe"))
    config |= {name: value for name, value in source.as_hf()[1].items() if name in _KEPT}

    def read_grown(weight: Weight) -> Iterable[np.ndarray]:
        if weight.path == ROUTER:
            return np.random.default_rng(seed).normal(0, 0.02, (model_config.layers, *weight.shape))
        blocks = read(weights(dense)[weight.path.replace("/experts/", "/")])
        if weight.name == "scale":
            return (np.asarray(block, np.float32) + dense.norm_offset for block in blocks)
        return (np.broadcast_to(block, weight.shape) for block in blocks)

    return Grown((family, config), model_config, read_grown)


def deepened(source: Source, read: Read, dropped: int) -> Grown:
    """The model without its last `dropped` blocks, and then the model without its first."""
    old = source.model_config
    if 2 * dropped >= old.layers:
        raise UserError(
            f"--drop-layers {dropped} would not make the model's {old.layers} layers more. "
            f"Give at most {(old.layers - 1) // 2}."
        )
    kept = old.layers - dropped
    model_config = dataclasses.replace(
        old, layers=2 * kept, local=old.local and old.local[:kept] + old.local[dropped:]
    )
    family, config = source.as_hf()
    text = dict(config.get("text_config", config))
    text["n_layer" if "n_layer" in text else "num_hidden_layers"] = model_config.layers
    if "layer_types" in family.write_config(model_config).get(
        "text_config", family.write_config(model_config)
    ):
        text["layer_types"] = layer_types(
            model_config.local_blocks
        )  # The join breaks the family's pattern of windows.

    def read_grown(weight: Weight) -> Iterator[np.ndarray]:
        yield from itertools.islice(read(weight), kept)
        if weight.stacked:
            yield from itertools.islice(read(weight), dropped, None)

    return Grown(
        (family, config | {"text_config": text} if "text_config" in config else text),
        model_config,
        read_grown,
    )
