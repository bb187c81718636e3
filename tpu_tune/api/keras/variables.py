"""Keras's view of the sharded arrays. A variable adopts its array, so there is one copy of the weights."""

from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.sharding import hosts


class ShardedVariable(keras.Variable):
    """Keeps its sharding. So do the slots that an optimizer makes for it."""

    def __init__(self, path: str, array: jax.Array, trainable: bool) -> None:
        *parents, layer, name = path.split("/")
        self.sharding = array.sharding
        with keras.name_scope(layer, override_parent="/".join(parents)):
            super().__init__(array, name=name, trainable=trainable, autocast=False, layout=array.sharding)

    def assign(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.shape == self.shape:
            # Keras would put all of it on one device first.
            value = hosts.put(value.astype(jnp.dtype(self.dtype), copy=False), self.sharding)
        elif isinstance(value, keras.Variable):  # A step cannot donate an array that two variables hold.
            value = jnp.copy(value.value)
        return super().assign(value)


class Int4Kernel:
    """Stands in for a variable, since Keras has none of 4 bits."""

    trainable = False
    dtype = "int4"

    def __init__(self, path: str, array: jax.Array) -> None:
        self.path, self.value, self.shape, self.sharding = path, array, array.shape, array.sharding

    def assign(self, value: np.ndarray) -> None:
        self.value = hosts.put(value.astype(jnp.int4), self.sharding)


class StackRow:
    """One layer's part of a stacked variable, under the path that it has in KerasHub."""

    regularizer = None

    def __init__(self, path: str, stack: ShardedVariable, row: int) -> None:
        self.path, self.name, self._stack, self._row = path, stack.name, stack, row
        self.shape, self.ndim = stack.shape[1:], stack.ndim - 1

    @property
    def dtype(self) -> str:
        return self._stack.dtype

    @property
    def trainable(self) -> bool:
        return self._stack.trainable

    @property
    def value(self) -> jax.Array:
        """A copy of the row."""
        whole: Any = self._stack.sharding
        sharding = NamedSharding(whole.mesh, PartitionSpec(*whole.spec[1:]))
        return jax.device_put(self._stack.value[self._row], sharding)

    def numpy(self) -> np.ndarray:
        return np.asarray(self.value)

    def assign(self, value: Any) -> None:
        if np.shape(value) != self.shape:
            raise ValueError(f"{self.path} has the shape {self.shape}, and the value {np.shape(value)}.")
        self._stack.assign(self._stack.value.at[self._row].set(jnp.asarray(value, self.dtype)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, dtype)

    def __repr__(self) -> str:
        return f"<Variable path={self.path}, shape={self.shape}, dtype={self.dtype}>"
