"""A mixture of experts' sizes and routing settings, and their checks."""

from dataclasses import dataclass
from typing import Literal

from tpu_tune.errors import UserError
from tpu_tune.sharding.mesh import check_axis


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether a token's chosen scores are scaled to add up to 1."""
    balance_weight: float = 0.0
    """Of the load balancing loss."""
    z_weight: float = 0.0
    """Of the router z-loss."""
    bias_rate: float = 0.0
    """How far each expert's bias moves in a step. At 0 there is no bias, unless it is pretrained."""
    has_pretrained_bias: bool = False
    scale: float = 1.0
    """Of the routing weights."""
    groups: int = 1
    top_groups: int = 1
    """A token's experts come from so many of the `groups`: those whose two best scores sum highest."""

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
        check_axis("expert", size, self.count, "experts", fewest=self.top_k)
