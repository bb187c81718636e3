"""What a Keras callback of `finetune` finds in `self.model`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tpu_tune.api.keras.backbone import Backbone
from tpu_tune.api.keras.causal_lm import CausalLM
from tpu_tune.checkpoints.loading import place
from tpu_tune.checkpoints.runs.checkpoints import Checkpoint
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.errors import UserError
from tpu_tune.model.weight import Params
from tpu_tune.model.weight_table import weights
from tpu_tune.sharding import hosts
from tpu_tune.train.callbacks.averaging import copied_to_host
from tpu_tune.train.inference_weights import InferenceWeights
from tpu_tune.train.loop import Loop

_RATE = (
    "logs['learning_rate'] has the rate. To shape it, set --schedule, or give --optimizer an optax schedule."
)
_OUR_WAY = {
    "optimizer": _RATE,
    "compile": "Set --optimizer and --metrics.",
    "fit": "The run is training it already.",
    "evaluate": "Give --eval-data, and read logs['val_loss'].",
    "test_on_batch": "Give --eval-data, and read logs['val_loss'].",
    "train_on_batch": "The run is training it already.",
}


class WeightsOfStep(list[Any]):
    """The result of `get_weights`, which remembers when it was taken."""

    step: int


@dataclass(frozen=True)
class SavedWeights:
    """Stands for what `get_weights` gave before the run was resumed."""

    checkpoint: Checkpoint

    @property
    def step(self) -> int:
        return self.checkpoint.step


class TrainingModel:
    """A `CausalLM` with the run's present weights, but for the members here.

    The step donates its weights, so the `CausalLM` lasts for one round of hooks, and is made only if used.
    """

    metrics = ()

    def __init__(self, stored: StoredModel, inference: InferenceWeights) -> None:
        self.stop_training = False
        self.replacement: dict[str, Any] = {}
        """For the step's line, if the last round of hooks replaced the weights."""
        self._stored, self._inference = stored, inference
        self._loop: Loop | None = None
        self._model: CausalLM | None = None
        self._given: list[jax.Array] = []
        """The values with which the variables of `_model` began."""
        self._is_in_order = False
        self._round = contextlib.ExitStack()

    @contextlib.contextmanager
    def during_hooks(self, loop: Loop) -> Iterator[None]:
        self._loop, self.replacement = loop, {}
        try:
            with self._round:
                yield
                self._take_assignments()
        finally:
            self._loop, self._model, self._given, self._is_in_order = None, None, [], False

    def get_weights(self) -> WeightsOfStep:
        """The trained weights alone, on the host. With several hosts, each has its shards of them."""
        loop = self._loop_in_order()
        self._take_assignments()
        copies = copied_to_host(loop.state.weights)
        arrays = WeightsOfStep(
            np.array(copies[p]) if hosts.count() == 1 else copies[p] for p in loop.job.trained
        )
        arrays.step = int(loop.state.step)
        return arrays

    def set_weights(self, arrays: Sequence[Any] | SavedWeights) -> None:
        loop = self._loop_in_order()
        self._take_assignments()
        like = loop.job.trained
        if isinstance(arrays, SavedWeights):
            table = weights(loop.job.model_config)
            new = {path: place(list(arrays.checkpoint.read(table[path])), like[path]) for path in like}
        elif [np.shape(array) for array in arrays] == [array.shape for array in like.values()]:
            new = {path: _on_devices(a, like[path]) for path, a in zip(like, arrays, strict=True)}
        else:
            raise UserError(
                f"set_weights takes the {len(like)} trained arrays that get_weights gives, in its order."
            )
        step = getattr(arrays, "step", None)
        is_unchanged = (
            step == int(loop.state.step) and not self.replacement and _are_equal(new, loop.state.weights)
        )
        self._replace(new)
        if is_unchanged:
            self.replacement = {}
        elif step:
            self.replacement["restored_step"] = step

    def jax_state_sync(self) -> None:
        """Keras calls this whenever a callback reads `self.model`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._present_model()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _OUR_WAY:
            raise UserError(f"A callback of finetune cannot use self.model.{name}. {_OUR_WAY[name]}")
        return getattr(self._present_model(), name)

    def _loop_in_order(self) -> Loop:
        if self._loop is None:
            raise UserError("A callback has its model only inside its hooks. After the run, use run.model.")
        if not self._is_in_order:
            self._round.enter_context(self._inference.in_model_order(self._loop))
            self._is_in_order = True
        return self._loop

    def _present_model(self) -> CausalLM:
        loop = self._loop_in_order()
        if self._model is None:
            inference = self._inference
            backbone = Backbone(self._stored, inference.execution, inference.layout, inference.params(loop))
            self._model = CausalLM(backbone, loop.job.seq_len)
            self._given = [variable.value for variable in self._model.weights]
        return self._model

    def _take_assignments(self) -> None:
        """Hands on what a callback has assigned to the `CausalLM`'s variables, or loaded into them."""
        if self._model is None:
            return
        assert self._loop
        variables = self._model.weights
        if len(variables) == len(self._given) and all(
            v.value is a for v, a in zip(variables, self._given, strict=True)
        ):
            return
        like, (_, config, params) = self._loop.job.trained, self._model.snapshot()
        frozen = {
            path: array for path, array in self._inference.params(self._loop).items() if path not in like
        }
        if config != self._inference.config or not _are_equal(frozen, params):
            raise UserError(
                "A callback changed a part of the model that the run does not train. Leave that out."
            )
        self._replace({path: _on_devices(params[path], like[path]) for path in like if path in params})

    def _replace(self, new: Params) -> None:
        assert self._loop
        self._loop.state = self._loop.state._replace(weights={**self._loop.state.weights, **new})
        self._model, self._given, self.replacement = None, [], {"weights_replaced": True}


def _on_devices(array: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """A copy, since the step donates it."""
    if isinstance(array, jax.Array):
        return jax.device_put(array, like.sharding, may_alias=False).astype(like.dtype)
    return place([np.asarray(array)], like)


def _are_equal(arrays: Params, others: Params) -> bool:
    return all(bool((array == others[path]).all()) for path, array in arrays.items())
