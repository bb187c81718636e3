"""Every weight of a model, from what its layers declare.

The layers that have a weight of the same name and shape keep it in one stack. So a model with dense layers
among sparse ones has full stacks for its attention, and shorter ones for its MLPs and its experts.
Only where a name comes in a second shape is there a second prefix, `decoder_block_b`.
"""

import dataclasses
import functools
import math
import string
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tpu_tune.errors import UserError, suggest
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.moe import Moe
from tpu_tune.model.weight import FIRST_STACK, MULTI_TOKEN, Role, Weight

EMBEDDINGS = "token_embedding/embeddings"
HEAD = "token_embedding/reverse_embeddings"
POSITIONS = "position_embedding/embeddings"
FINAL_NORM = "final_normalization"
MTP_JOIN = f"{MULTI_TOKEN}/join/projection"

_PREFIXES = (FIRST_STACK, *(f"{FIRST_STACK}_{letter}" for letter in string.ascii_lowercase[1:]))
EVERY_TARGET = ("all", "all-linear")


@functools.lru_cache(64)
def weights(config: ModelConfig) -> Mapping[str, Weight]:
    """By path."""
    every = [*_embeddings(config), *_stacks(config), *config.norm.weights(FINAL_NORM, hidden=config.hidden)]
    if config.mtp_weight:
        every += _multi_token_weights(config)
    return types.MappingProxyType({weight.path: weight for weight in every})


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(weight.array_shape) for weight in weights(config).values())


def trained_paths(config: ModelConfig) -> list[str]:
    return [path for path, weight in weights(config).items() if weight.trains_under_lora or not config.lora]


def quantized_paths(config: ModelConfig) -> list[str]:
    if not config.quantize:
        return []
    return [
        path for path, weight in weights(config).items() if weight.stacked and weight.role is Role.PROJECTION
    ]


def lora_targets(names: Sequence[str], config: ModelConfig) -> tuple[str, ...]:
    """Our names for the projections that `names` asks for, in the model's order."""
    spellings: dict[str, list[str]] = {}
    for layer in dict.fromkeys(config.layers):
        for target, usual in (*layer.mixer.LORA_TARGETS.items(), *layer.mlp.LORA_TARGETS.items()):
            spellings.setdefault(target, [target, *EVERY_TARGET]).extend(usual)
    known = list(dict.fromkeys([*spellings, *(name for each in spellings.values() for name in each)]))
    for name in names:
        if name not in known:
            raise UserError(f"The LoRA target '{name}' matches no kernel. {suggest(name, known)}")
    targets = tuple(target for target, each in spellings.items() if set(each) & set(names))
    present = {weight.lora_target for weight in weights(config).values()}
    absent = [target for target in targets if target not in present]
    if absent and len(targets) < len(spellings):
        name = next(name for name in names if name in spellings[absent[0]])
        raise UserError(f"The LoRA target '{name}' matches no kernel: this model lacks it. Drop it.")
    return targets


def multi_token_layer(config: ModelConfig) -> LayerConfig:
    """Like the model's last layer, but dense, and with attention over the whole row."""
    mlp = config.layers[-1].mlp
    widest = max(config.attentions, key=lambda mixer: mixer.window or math.inf)
    return dataclasses.replace(
        config.layers[-1],
        mixer=dataclasses.replace(widest, window=None),
        mlp=mlp.as_dense() if isinstance(mlp, Moe) else mlp,
    )


def _embeddings(config: ModelConfig) -> Iterator[Weight]:
    vocab, hidden, inputs = config.vocab, config.hidden, ("hidden",)
    yield Weight.of(EMBEDDINGS, Role.EMBEDDING, inputs, vocab=vocab, hidden=hidden)
    if not config.tied_head:
        yield Weight.of(HEAD, Role.MATRIX, inputs, hidden=hidden, vocab=vocab)
    if config.learned_positions:
        yield Weight.of(POSITIONS, Role.EMBEDDING, inputs, max_positions=config.max_positions, hidden=hidden)


def _declared(config: ModelConfig, layer: LayerConfig) -> list[list[Weight]]:
    """The weights of a layer's norms, of its mixer and of its MLP."""
    sizes = config.hidden, config.norm
    return [
        list(layer.norm_weights(*sizes)),
        list(layer.mixer.weights(*sizes)),
        list(layer.mlp.weights(*sizes)),
    ]


def _stacks(config: ModelConfig) -> Iterator[Weight]:
    declared = {layer: _declared(config, layer) for layer in dict.fromkeys(config.layers)}
    by_prefix: dict[str, dict[str, Weight]] = {prefix: {} for prefix in _PREFIXES}
    holders: dict[Weight, list[int]] = {}
    for number, layer in enumerate(config.layers):
        for part in declared[layer]:
            prefix = next(prefix for prefix, taken in by_prefix.items() if _fits(part, taken))
            for weight in part:
                by_prefix[prefix][weight.name] = weight
                holders.setdefault(dataclasses.replace(weight, prefix=prefix), []).append(number)
    stacks = [dataclasses.replace(weight, layers=tuple(numbers)) for weight, numbers in holders.items()]
    for weight in stacks:
        yield weight
        if config.lora and config.lora.adapts(weight):
            yield from weight.adapters(config.lora.rank)
            if config.lora.use_dora:
                yield weight.magnitude()


def _fits(part: Iterable[Weight], taken: Mapping[str, Weight]) -> bool:
    return all(taken.get(weight.name, weight) == weight for weight in part)


def _multi_token_weights(config: ModelConfig) -> list[Weight]:
    hidden = config.hidden
    join_name = MTP_JOIN.removeprefix(f"{MULTI_TOKEN}/")
    own = [
        *(weight for part in _declared(config, multi_token_layer(config)) for weight in part),
        *config.norm.weights("hidden_norm", hidden=hidden),
        *config.norm.weights("next_norm", hidden=hidden),
        Weight.of(join_name, Role.MATRIX, ("halves", "hidden"), halves=2, hidden=hidden, joined=hidden),
    ]
    return [dataclasses.replace(weight, prefix=MULTI_TOKEN) for weight in own]
