"""AdamW and its learning-rate schedules."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tpu_tune.checkpoints.runs.state import TrainState
from tpu_tune.model.weight import Params

_FINAL_SHARE = 0.1
"""Of the peak learning rate, at the last step."""


@dataclass(frozen=True)
class AdamW:
    weight_decay: float
    max_grad_norm: float
    moments: str
    """The dtype in which Adam's moments are stored."""

    def update(
        self, state: TrainState, gradients: Params, learning_rate: jax.Array, decays: Mapping[str, bool]
    ) -> TrainState:
        """`decays` says for each weight whether weight decay applies to it."""
        optimizer = optax.chain(
            optax.clip_by_global_norm(self.max_grad_norm) if self.max_grad_norm else optax.identity(),
            optax.adamw(
                learning_rate,
                # Rounding to bfloat16's 8 bits would lose a change of 0.1%, but keeps one of 5%.
                b2=0.999 if self.moments == "float32" else 0.95,
                weight_decay=self.weight_decay,
                mask=dict(decays),
            ),
        )
        # The moments are kept apart from optax's nested state, so that checkpoints outlive its versions.
        mu, nu = optax.tree.cast((state.mu, state.nu), jnp.float32)
        optax_state = optax.tree.set(optimizer.init(state.weights), count=state.step, mu=mu, nu=nu)
        updates, optax_state = optimizer.update(gradients, optax_state, state.weights)
        mu, nu = (optax.tree.cast(optax.tree.get(optax_state, name), self.moments) for name in ("mu", "nu"))
        weights = optax.apply_updates(state.weights, updates)
        return state._replace(step=state.step + 1, weights=weights, mu=mu, nu=nu)


def learning_rates(schedule: str, peak: float, warmup: int, steps: int) -> np.ndarray:
    """The rate of each step. It climbs to `peak` at step `warmup`, or starts there, and ends at a tenth."""
    step = np.arange(1, steps + 1)
    peak_step = max(warmup, 1)
    done = np.clip((step - peak_step) / max(steps - peak_step, 1), 0, 1)
    share = {
        "cosine": _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + np.cos(np.pi * done)) / 2,
        "linear": 1 - (1 - _FINAL_SHARE) * done,
        "exponential": _FINAL_SHARE**done,
        "constant": 1.0,
    }[schedule]
    return (peak * np.minimum(step / peak_step, 1) * share).astype(np.float32)
