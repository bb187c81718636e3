"""Moves experts between devices during a run, so that each device has about the same work.

The step reads the placement from an array, so a move compiles nothing and changes no result beyond rounding.
"""

import collections
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tpu_tune.checkpoints.runs.state import TrainState
from tpu_tune.console.display import say
from tpu_tune.model.block import Params
from tpu_tune.model.config import SLOTS, weights
from tpu_tune.moe import placement
from tpu_tune.ops.quantized import SCALES
from tpu_tune.sharding import hosts
from tpu_tune.train.step import Job

_WINDOW = 50
"""The forecast is the mean load of this many steps."""

_HORIZON = 500
"""Routing drifts, so a move must pay for itself within this many steps."""

_NOISE = 0.03
"""A layer stays as it is unless its busiest device would shed this share of the mean load."""

_LOADS_A_LINE = 1024
"""A larger table of loads is logged only every few steps."""


@dataclass(frozen=True)
class Terms:
    every: int
    """Steps between looks at the load. 0 never moves an expert."""
    move_cost: float
    """The time of a move, in units of the experts' work in one step under an even load."""
    checkpoint_every: int


class Migration:
    """Owns the frozen weights while a run lasts, since a move replaces them."""

    def __init__(self, job: Job, frozen: Params, terms: Terms) -> None:
        self._job, self._terms = job, terms
        self._devices = job.execution.mesh.shape["expert"]
        self._recent: collections.deque[np.ndarray] = collections.deque(maxlen=_WINDOW)
        banks = [path for path, weight in weights(job.model_config).items() if weight.is_bank]
        self._banks = [*banks, *(path + SCALES for path in banks)]
        self._home = np.tile(
            np.arange(job.model_config.experts.count if job.model_config.experts else 0),
            (job.model_config.layers, 1),
        )
        self.frozen = dict(frozen)
        self._settle(self._home)

    def observe(self, step: int, load: np.ndarray) -> dict[str, Any]:
        """Notes a step's load (layers, experts), and gives its metrics."""
        self._recent.append(load)
        metrics = {"device_imbalance": float(placement.imbalance(load, self._slots, self._devices).mean())}
        if (step - 1) % math.ceil(load.size / _LOADS_A_LINE):
            return metrics
        on_devices = placement.device_load(load, self._slots, self._devices)
        return {**metrics, "expert_load": load.tolist(), "device_load": on_devices.tolist()}

    def facts(self) -> dict[str, Any]:
        """What a resumed run needs to compute, bit for bit, what this one will."""
        if not self._job.slots:
            return {}
        recent = [load.tolist() for load in self._recent]
        return {"experts": {"devices": self._devices, "slots": self._slots.tolist(), "recent_loads": recent}}

    def resumed(self, state: TrainState, facts: dict[str, Any]) -> TrainState:
        """Moves the experts to where a checkpoint's run had them, if the mesh has as many places."""
        if (experts := facts.get("experts", {})).get("devices") != self._devices:
            return state
        self._recent.extend(map(np.array, experts["recent_loads"]))
        return self._move_all(state, np.array(experts["slots"]))

    def is_due(self, step: int) -> bool:
        return bool(self._job.slots and self._terms.every) and step % self._terms.every == 0

    def rebalanced(self, state: TrainState, steps_left: int) -> TrainState:
        """Moves the experts if that saves more time than it takes."""
        forecast = np.mean(self._recent, axis=0)
        along_axis = np.moveaxis(
            self._job.execution.mesh.devices, self._job.execution.mesh.axis_names.index("expert"), 0
        )
        owners = [devices.flat[0].process_index for devices in along_axis]
        proposed = np.stack([placement.place(load, owners) for load in forecast])
        now, then = (placement.imbalance(forecast, slots, self._devices) for slots in (self._slots, proposed))
        better = now - then > _NOISE
        gain = float(np.mean((now - then) * better))
        horizon = min(steps_left, _HORIZON)
        # Once experts have left home, they go there and back for each checkpoint, and return at the end.
        later = (
            2 * (horizon // self._terms.checkpoint_every) + 1
            if np.array_equal(self._slots, self._home)
            else 0
        )
        if gain * horizon <= (1 + later) * self._terms.move_cost:
            return state
        say(
            f"Moving experts: the busiest device has {now.mean():.2f} times the mean load, "
            f"and should get {now.mean() - gain:.2f}."
        )
        return self._move_all(state, np.where(better[:, None], proposed, self._slots))

    def at_home(self, state: TrainState) -> TrainState:
        """Puts every expert back in its own place, for good."""
        return self._move_all(state, self._home)

    def for_saving(self, state: TrainState) -> TrainState:
        """The state in the experts' own order. `after_saving` undoes this."""
        return self._move_state(state, self._slots, self._home)

    def after_saving(self, state: TrainState) -> TrainState:
        return self._move_state(state, self._home, self._slots)

    def _move_all(self, state: TrainState, slots: np.ndarray) -> TrainState:
        state = self._move_state(state, self._slots, slots)
        self.frozen = self._move(self.frozen, self._slots, slots)
        self._settle(slots)
        return state

    def _move_state(self, state: TrainState, old: np.ndarray, new: np.ndarray) -> TrainState:
        moved, mu, nu = (self._move(arrays, old, new) for arrays in (state.weights, state.mu, state.nu))
        return state._replace(weights=moved, mu=mu, nu=nu)

    def _move(self, arrays: Any, old: np.ndarray, new: np.ndarray) -> dict[str, jax.Array]:
        moving = () if np.array_equal(old, new) else self._banks
        order = self._job.block_order
        return {
            path: placement.moved(array, old[order], new[order]) if path in moving else array
            for path, array in arrays.items()
        }

    def _settle(self, slots: np.ndarray) -> None:
        self._slots = slots
        if like := self._job.slots.get(SLOTS):
            self.frozen[SLOTS] = hosts.put(slots[self._job.block_order].astype(np.int32), like.sharding)
