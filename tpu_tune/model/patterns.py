"""Which of a model's layers run the same program, and the repeats in their order that become loops."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.sublayer import Mixer


@dataclass(frozen=True)
class LayerKind:
    """Layers that run the same program. It is traced once, wherever they stand."""

    config: LayerConfig
    """The first one's."""
    variants: tuple[Mixer, ...]
    """The different mixers among them: see `Mixer.scan_key`."""
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Repeat:
    count: int
    body: "Pattern"


Pattern = tuple[Repeat | int, ...]
"""Layers in their order, each as the number of its kind."""


@functools.lru_cache(64)
def layer_kinds(config: ModelConfig) -> tuple[LayerKind, ...]:
    alike: dict[Hashable, list[int]] = {}
    for number, layer in enumerate(config.layers):
        key = layer.mixer.scan_key(), dataclasses.replace(layer, mixer=None)  # type: ignore[arg-type]
        alike.setdefault(key, []).append(number)
    return tuple(
        LayerKind(
            config.layers[numbers[0]],
            tuple(dict.fromkeys(config.layers[number].mixer for number in numbers)),
            tuple(numbers),
        )
        for numbers in alike.values()
    )


def kind_of_each_layer(config: ModelConfig) -> list[int]:
    kinds = {number: index for index, kind in enumerate(layer_kinds(config)) for number in kind.layers}
    return [kinds[number] for number in range(len(config.layers))]


@functools.lru_cache(64)
def cache_places(config: ModelConfig, length: int) -> tuple[tuple[int, int], ...]:
    """For each layer, the kind whose cache it reads in generation, and its first entry there."""
    order, places, latest = kind_of_each_layer(config), [], {}
    used = dict.fromkeys(order, 0)
    for kind, layer in zip(order, config.layers, strict=True):
        latest[layer.mixer] = kind, used[kind]
        used[kind] += layer.mixer.cache_entries(length)
        places.append(latest[layer.mixer.cache_owner()])
    return tuple(places)


@functools.lru_cache(64)
def period(config: ModelConfig) -> int:
    """The fewest layers that, repeated, make the whole model. A pipeline cuts only between such repeats."""
    kinds = kind_of_each_layer(config)
    return next(n for n in range(1, len(kinds) + 1) if kinds[:n] * (len(kinds) // n) == kinds)


def repeated_unit(period: int) -> str:
    """What a pipeline shares out, for messages."""
    return "layers" if period == 1 else f"repeats of {period} layers"


def find_pattern(kinds: Sequence[int]) -> Pattern:
    """From the first layer on, takes the repeat that covers the most layers.

    Two dense layers and then three times a sparse and a dense one, [0, 0, 1, 0, 1, 0, 1, 0], give
    (Repeat(2, (0,)), Repeat(3, (1, 0))).
    """
    if not kinds:
        return ()
    repeating = [length for length in range(1, len(kinds) // 2 + 1) if _repeats(kinds, length) > 1]
    if not repeating:
        return (kinds[0], *find_pattern(kinds[1:]))
    length = max(repeating, key=lambda length: length * _repeats(kinds, length))
    count = _repeats(kinds, length)
    return (Repeat(count, find_pattern(kinds[:length])), *find_pattern(kinds[length * count :]))


def layer_count(pattern: Pattern) -> int:
    return sum(item.count * layer_count(item.body) if isinstance(item, Repeat) else 1 for item in pattern)


def _repeats(kinds: Sequence[int], length: int) -> int:
    count = 1
    while kinds[count * length : (count + 1) * length] == kinds[:length]:
        count += 1
    return count
