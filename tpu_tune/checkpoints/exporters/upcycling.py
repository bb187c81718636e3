"""Upcycling: makes a larger model from another, by turning its MLPs into experts or by repeating layers."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tpu_tune import families
from tpu_tune.checkpoints.exporters.hf_export import ReadWeight, family_and_config
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.errors import UserError
from tpu_tune.families.common.hf import HfFamily
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import ROUTER, Moe
from tpu_tune.model.weight import Role, Weight
from tpu_tune.model.weight_table import weights
from tpu_tune.moe.experts import Experts

_KEPT_CONFIG_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype", "dtype")


class UpcycledModel(NamedTuple):
    """The arguments of `hf_export.write_model`."""

    family_and_config: tuple[HfFamily, dict[str, Any]]
    model_config: ModelConfig
    read: ReadWeight


def with_experts(stored: StoredModel, read: ReadWeight, experts: Experts, seed: int) -> UpcycledModel:
    """Sparse upcycling: every expert starts as a copy of its layer's MLP.

    A token's routing weights add up to 1, so the logits stay what they were, whichever experts the new,
    random router picks. Training then makes the copies differ.
    """
    dense = stored.merged_config
    if dense.experts:
        raise UserError("This model has experts already. Give a dense model.")
    if len(dense.attentions) < len(dense.layers):
        raise UserError(
            "A model with recurrent layers cannot be given experts here. Choose one with attention alone."
        )
    mlps = {layer.mlp for layer in dense.layers}
    mlp = mlps.pop()
    if mlps or not isinstance(mlp, Mlp) or mlp.bias or not mlp.gated:
        raise UserError(
            "This model's MLPs have biases, have no gate or differ from layer to layer, and no family of "
            "experts can hold that. Choose another model."
        )
    moe = Moe(experts=experts, width=mlp.width, activation=mlp.activation)
    model_config = dataclasses.replace(
        dense,
        layers=tuple(dataclasses.replace(layer, mlp=moe) for layer in dense.layers),
        norm=dataclasses.replace(dense.norm, offset=0.0),
    )
    family, config = families.describe(model_config, ("mixtral", "granitemoe", "qwen3_moe"))
    config |= {name: value for name, value in stored.source.as_hf()[1].items() if name in _KEPT_CONFIG_FIELDS}

    originals = weights(dense)
    projections = {weight.lora_target: weight for weight in originals.values() if weight.lora_target}

    def read_upcycled(weight: Weight) -> Iterable[np.ndarray]:
        if weight.path == ROUTER:
            return np.random.default_rng(seed).normal(0, 0.02, weight.array_shape)
        arrays = read(projections[weight.lora_target] if weight.lora_target else originals[weight.path])
        if weight.role is Role.SCALE:
            return (np.asarray(array, np.float32) + dense.norm.offset for array in arrays)
        return (np.broadcast_to(array, weight.shape) for array in arrays)

    return UpcycledModel((family, config), model_config, read_upcycled)


def deepened(stored: StoredModel, read: ReadWeight, dropped: int) -> UpcycledModel:
    """Depth up-scaling: the model without its last `dropped` layers, and then without its first."""
    old = stored.merged_config
    depth = len(old.layers)
    if 2 * dropped >= depth:
        raise UserError(
            f"--drop-layers {dropped} would not make the model's {depth} layers more. "
            f"Give at most {(depth - 1) // 2}."
        )
    kept = depth - dropped
    model_config = dataclasses.replace(old, layers=old.layers[:kept] + old.layers[dropped:])
    if not old.layers_stand_alone:
        raise UserError(
            "This model's layers share keys or have embeddings of their own, so they cannot be repeated. "
            "Choose another model."
        )
    family, old_config = family_and_config(stored)
    config = families.with_layers(family, old_config, model_config)
    if not config:
        raise UserError(
            f"With --drop-layers {dropped}, the kinds of layers come in an order that no {family.model_type} "
            "config can state. Drop more layers."
        )

    def read_upcycled(weight: Weight) -> Iterator[np.ndarray]:
        if not weight.stacked:
            yield from read(weights(old)[weight.path])
            return
        # By name, since the stacks' prefixes follow the order in which shapes first occur.
        number = weight.layers[0] if weight.layers[0] < kept else weight.layers[0] - kept + dropped
        original = next(w for w in weights(old).values() if w.name == weight.name and number in w.layers)
        yield from itertools.islice(read(original), bisect.bisect_left(original.layers, kept))
        yield from itertools.islice(read(original), bisect.bisect_left(original.layers, dropped), None)

    return UpcycledModel((family, config), model_config, read_upcycled)
