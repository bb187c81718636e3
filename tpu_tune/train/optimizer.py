"""AdamW and its learning-rate schedules."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tpu_tune.checkpoints.runs.state import TrainState
from tpu_tune.model.block import Params

_FINAL_SHARE = 0.1


@dataclass(frozen=True)
class AdamW:
    weight_decay: float
    max_grad_norm: float
    moments: str

    def update(self, state: TrainState, gradients: Params, learning_rate: jax.Array) -> TrainState:
        optimizer = optax.chain(
            optax.clip_by_global_norm(self.max_grad_norm) if self.max_grad_norm else optax.identity(),
            optax.adamw(
                learning_rate,
                # A step of 0.001 is lost when it is rounded to bfloat16's 8 bits. One of 0.05 is not.
                b2=0.999 if self.moments == "float32" else 0.95,
                weight_decay=self.weight_decay,
                mask={path: not path.endswith(("/scale", "/bias")) for path in state.weights},
            ),
        )
        # The moments are kept apart from optax's nested state, so that checkpoints outlive its versions.
        mu, nu = optax.tree.cast((state.mu, state.nu), jnp.float32)
        slots = optax.tree.set(optimizer.init(state.weights), count=state.step, mu=mu, nu=nu)
        changes, slots = optimizer.update(gradients, slots, state.weights)
        mu, nu = (optax.tree.cast(optax.tree.get(slots, name), self.moments) for name in ("mu", "nu"))
        weights = optax.apply_updates(state.weights, changes)
        return state._replace(step=state.step + 1, weights=weights, mu=mu, nu=nu)


def learning_rates(schedule: str, peak: float, warmup: int, steps: int) -> np.ndarray:
    """The rate of each step. It climbs to `peak` at step `warmup`, or starts there, and ends at a tenth."""
    step = np.arange(1, steps + 1)
    top = max(warmup, 1)
    done = np.clip((step - top) / max(steps - top, 1), 0, 1)
    share = {
        "cosine": _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + np.cos(np.pi * done)) / 2,
        "linear": 1 - (1 - _FINAL_SHARE) * done,
        "exponential": _FINAL_SHARE**done,
        "constant": 1.0,
    }[schedule]
    return (peak * np.minimum(step / top, 1) * share).astype(np.float32)
