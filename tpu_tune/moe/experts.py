"""What a mixture of experts is made of, and the checks on it."""

from dataclasses import dataclass
from typing import Literal

from tpu_tune.errors import UserError


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether a token's chosen scores are scaled to add up to 1."""
    balance_weight: float = 0.0
    z_weight: float = 0.0
    bias_rate: float = 0.0
    """How far each expert's bias moves in a step. At 0 there is no bias."""

    def __post_init__(self) -> None:
        if self.count < 1:
            raise UserError(f"The number of experts is {self.count}. Give at least 1.")
        if not 1 <= self.top_k <= self.count:
            other = f", or at least {self.top_k} experts" if self.top_k > 0 else ""
            raise UserError(
                f"Each token cannot take the top {self.top_k} of {self.count} experts. Give a top-k from 1 "
                f"to {self.count}{other}."
            )
        if self.scores not in ("softmax", "sigmoid"):
            raise UserError(f"Unknown router scores {self.scores!r}. Choose from: softmax, sigmoid.")
        if min(self.balance_weight, self.z_weight, self.bias_rate) < 0:
            raise UserError("A router's loss weights and bias rate must be at least 0.")

    def check_axis(self, size: int) -> None:
        """Each device of the `expert` axis holds the same number of whole experts."""
        if self.count % size == 0:
            return
        divisors = [d for d in range(1, self.count + 1) if self.count % d == 0]
        sizes = [max(d for d in divisors if d < size), *[d for d in divisors if d > size][:1]]
        below = self.count // size * size
        counts = [count for count in (below, below + size) if count >= self.top_k]
        raise UserError(
            f"The mesh axis expert={size} does not divide {self.count} experts. The nearest valid sizes are "
            f"{' and '.join(f'expert={s}' for s in sizes)}; "
            f"expert={size} would take {' or '.join(map(str, counts))} experts."
        )
