"""A model in memory as a `StoredModel`, which loading, merging and the exporters then read as any other."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from tpu_tune.checkpoints.live_weights import Arrays, LiveWeights, layers_of, on_host
from tpu_tune.checkpoints.loading import assembled
from tpu_tune.checkpoints.merging import read_rounded
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import quantized_paths, trained_paths, weights
from tpu_tune.ops.quantized import SCALES
from tpu_tune.sharding import hosts


@dataclass(frozen=True, eq=False)
class LiveModel:
    """With several hosts, all must call the same methods."""

    origin: StoredModel
    """What it was loaded from, whose weights may have changed or gone since."""
    model_config: ModelConfig
    arrays: Arrays
    """Its present weights. Those that are missing here are still the origin's."""
    execution: Execution

    @property
    def is_on_devices(self) -> bool:
        return all(isinstance(self.arrays.get(path), jax.Array) for path in weights(self.model_config))

    def without_weights(self) -> StoredModel:
        """For its config and its tokenizer."""
        settings = self.origin.run_settings
        if settings:  # A run's multi-token layer is not part of its model.
            settings = dataclasses.replace(settings, mtp_weight=None)
        return dataclasses.replace(
            self.origin,
            model_config=self.model_config,
            run_settings=settings,
            step=None,
            new_tokens=None,  # Their rows are in memory, and must not start anew.
        )

    def as_stored(self) -> StoredModel:
        """Adapters are copied to the host. The base is read from the devices if it is no longer the origin's.

        Otherwise the origin's files give it, as they do for a run: unquantized, and in their own type.
        """
        adapters = None
        if self.model_config.lora:
            table = weights(self.model_config)
            copies = {path: on_host(self.arrays[path], table[path]) for path in self._adapter_paths}
            adapters = LiveWeights(copies)
        tuned = self._base(adapters) if self.has_other_base() else self.origin.tuned
        return dataclasses.replace(self.without_weights(), tuned=tuned, adapters=adapters)

    def has_other_base(self) -> bool:
        """Whether a weight under the adapters differs from what loading the origin would give now."""
        if self.origin.adapters and not self.model_config.lora:
            return True
        skipped = {*self._adapter_paths, *quantized_paths(self.model_config)}  # Nothing changes the latter.
        compared = [
            w for path, w in weights(self.model_config).items() if path in self.arrays.keys() - skipped
        ]
        # Small weights go first: training changes them too, and they show it soonest.
        compared.sort(key=lambda weight: self.arrays[weight.path].size)
        return not all(map(self._is_as_stored, compared))

    @property
    def _adapter_paths(self) -> list[str]:
        """With whatever else trains under LoRA."""
        return trained_paths(self.model_config) if self.model_config.lora else []

    def _base(self, adapters: LiveWeights | None) -> LiveWeights:
        def read_missing(weight: Weight) -> Iterable[np.ndarray]:
            """A table that trains beside the adapters stands in for the base's, whose files may be gone."""
            return (adapters if adapters and adapters.holds(weight.path) else self.origin).read(weight)

        table, trained = weights(self.model_config), self._adapter_paths
        base = (path for path in self.arrays if path.removesuffix(SCALES) in table and path not in trained)
        arrays = {path: self.arrays[path] for path in sorted(base)}
        if hosts.count() > 1:  # Reading is a collective, so it cannot wait for a host that writes alone.
            arrays = {
                path: on_host(array, table[path.removesuffix(SCALES)], in_file=True)
                for path, array in arrays.items()
            }
        return LiveWeights(arrays, self.execution.dtype, read_missing)

    def _is_as_stored(self, weight: Weight) -> bool:
        array = self.arrays[weight.path]
        bits = f"uint{8 * array.dtype.itemsize}"
        stored_layers = self._stored_layers(weight, array.dtype)
        for layer in layers_of(array, weight):
            stored = next(stored_layers, None)
            is_same = stored is not None and np.array_equal(stored.view(bits), layer.view(bits))
            if not all(hosts.gather(is_same)):
                return False
        return True

    def _stored_layers(self, weight: Weight, dtype: np.dtype) -> Iterator[np.ndarray]:
        """They end early if the origin no longer has its files."""
        if weights(self.origin.model_config).get(weight.path) != weight:
            return
        try:
            for layer in read_rounded(self.origin, weight, dtype.name):
                yield assembled(layer, weight.shape, dtype)
        except (OSError, ValueError):  # A UserError is one, as is that of mapping a file that was cut.
            return
