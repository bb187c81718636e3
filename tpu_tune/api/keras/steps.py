"""Compiles one of Keras's steps for the model's mesh. Keras's trainer calls the result."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.api.keras.variables import Int4Kernel, ShardedVariable
from tpu_tune.compat import private_apis
from tpu_tune.console.display import say, warn
from tpu_tune.errors import UserError
from tpu_tune.model.layers.moe import ROUTER_BIAS
from tpu_tune.ops.tuning import compiler_options
from tpu_tune.sharding import hosts
from tpu_tune.sharding.devices import is_out_of_memory
from tpu_tune.sharding.mesh import ROW_AXES, fitting_spec
from tpu_tune.train.compiling import Options, with_accepted_options

State = tuple[list[Any], ...]
"""Keras's: the values of the trainable variables, of the non-trainable ones, and of the further groups."""

TRAINING = ("trainable", "non_trainable", "optimizer", "metrics")
EVALUATION = ("trainable", "non_trainable", "metrics")
PREDICTION = ("trainable", "non_trainable")


def signature(model: Any) -> Any:
    """What a compiled step depends on, and can change without another `compile`."""
    backbone = model.backbone
    return backbone.model_config, [(v.trainable, v.dtype) for v in backbone.weights], model.trainable


class ShardedStep:
    """What this adds to Keras's own `jax.jit` of a step:

    - The whole state is on the model's mesh and keeps its sharding, so the step compiles once.
    - Frozen weights are neither donated nor returned, and 4-bit kernels are arguments, not constants.
    - A TPU's compiler gets our options.
    - The model keeps its weights if a step fails or is interrupted.
    """

    def __init__(self, model: Any, step: Callable[[State, Any], tuple[Any, State]], groups: tuple[str, ...]):
        self.signature = signature(model)
        self._model, self._step, self._groups = model, step, groups
        self._mesh = model.backbone.execution.mesh
        self._is_frozen = [  # The routers' bias and the state of dropout change without a gradient.
            isinstance(variable, ShardedVariable) and variable.path != ROUTER_BIAS
            for variable in model.non_trainable_variables
        ]
        self._int4 = [v for v in model.backbone.by_path.values() if isinstance(v, Int4Kernel)]
        self._jitted: Any = None

    def __call__(self, state: State, iterator: Iterator[Any]) -> tuple[Any, State]:
        changing, frozen = self._split(state)
        results: list[tuple[Any, State]] = []
        try:
            batches = [next(iterator), *itertools.islice(iterator, self._model.steps_per_execution - 1)]
            for data in batches:
                arguments = self.arguments(self._joined(results[-1][1], frozen) if results else state, data)
                self._run(arguments, results)
        except BaseException:
            latest = self._joined(results[-1][1] if results else changing, frozen)
            if not any(array.is_deleted() for array in jax.tree.leaves(latest)):
                private_apis.return_keras_state(self._model, dict(zip(self._groups, latest, strict=True)))
            raise
        outputs, changing = results[-1]
        if self._groups == PREDICTION and len(results) > 1:
            outputs = jnp.concatenate([result[0] for result in results])
        return outputs, self._joined(changing, frozen)

    def arguments(self, state: State, data: Any) -> tuple[State, Any, Any]:
        """What the jitted step takes: the state that changes, the frozen weights and the batch."""
        changing, frozen = self._split(jax.tree.map(self._on_mesh, state))
        return changing, (frozen, [kernel.value for kernel in self._int4]), jax.tree.map(self._rows, data)

    def jitted(self, changing: State, options: Options) -> Any:
        # A new function each time, or JAX would reuse its trace after the model has changed.
        return jax.jit(
            lambda *arguments: self._pure(*arguments),
            donate_argnums=0 if self._groups == TRAINING else (),
            out_shardings=(None, jax.tree.map(lambda array: array.sharding, changing)),
            compiler_options=dict(options),
        )

    def _run(self, arguments: tuple[State, Any, Any], results: list[Any]) -> None:
        def run(function: Any) -> Any:
            # In one call, so that no interrupt falls between donating the state and keeping the new one.
            results.extend(itertools.starmap(function, [arguments]))
            return function

        model, backbone = self._model, self._model.backbone
        if model.run_eagerly or not model.jit_compile:
            run(self._pure)
        elif self._jitted:
            run(self._jitted)
        else:
            options = compiler_options(backbone.execution.target)
            try:
                self._jitted, warning = with_accepted_options(
                    lambda kept: run(self.jitted(arguments[0], kept)), options
                )
            except jax.errors.JaxRuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._save_less()
                self._run(arguments, results)
            else:
                if warning:
                    warn(warning)

    def _save_less(self) -> None:
        backbone = self._model.backbone
        if backbone.saves_least or self._groups != TRAINING:
            raise UserError(
                "The step does not fit in the devices' memory. Lower batch_size or the sequence length. In "
                "training, the optimizer's gradient_accumulation_steps makes up for a smaller batch, and "
                "enable_lora and tpu_tune.load(name, quantize='int4') leave more room."
            ) from None
        say("That step does not fit in memory. Trying the one that needs the least.")
        backbone.saves_least = True

    def _pure(self, changing: State, frozen: Any, data: Any) -> tuple[Any, State]:
        variables, int4 = frozen
        with self._int4_values(int4):
            outputs, state = self._step(self._joined(changing, variables), data)
        return outputs, self._split(state)[0]

    @contextlib.contextmanager
    def _int4_values(self, values: list[jax.Array]) -> Iterator[None]:
        before = [kernel.value for kernel in self._int4]
        try:
            for kernel, value in zip(self._int4, values, strict=True):
                kernel.value = value
            yield
        finally:
            for kernel, value in zip(self._int4, before, strict=True):
                kernel.value = value

    def _split(self, state: State) -> tuple[State, list[Any]]:
        """The state with None in place of each frozen weight, and those weights in their places."""
        trainable, non_trainable, *others = state
        pairs = list(zip(non_trainable, self._is_frozen, strict=True))
        changing = [None if is_frozen else value for value, is_frozen in pairs]
        frozen = [value if is_frozen else None for value, is_frozen in pairs]
        return (list(trainable), changing, *map(list, others)), frozen

    def _joined(self, changing: State, frozen: list[Any]) -> State:
        trainable, non_trainable, *others = changing
        values = [one if other is None else other for one, other in zip(non_trainable, frozen, strict=True)]
        return (trainable, values, *others)

    def _on_mesh(self, array: jax.Array) -> jax.Array:
        """Keras makes the metrics and an optimizer's scalars on one device, or on its distribution's mesh."""
        if getattr(array.sharding, "mesh", None) == self._mesh:
            return array
        return jax.device_put(array, NamedSharding(self._mesh, PartitionSpec()))

    def _rows(self, array: Any) -> jax.Array:
        others = [None] * (array.ndim - 1)
        sharding = NamedSharding(self._mesh, fitting_spec(self._mesh, array.shape, ROW_AXES, *others))
        if isinstance(array, jax.Array):
            return jax.device_put(array, sharding)
        return hosts.put(np.asarray(array), sharding)
