"""The towers' linear layer, which may keep its inputs and its outputs within stored bounds."""

from collections.abc import Iterator

from tpu_tune.families.common.towers import TRANSPOSED, JoinedHeads, TensorPair

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def clipped_linear(
    group: str,
    module: str,
    axes: tuple[int, ...] = TRANSPOSED,
    joined: JoinedHeads | None = None,
    *,
    has_bounds: bool = True,
) -> Iterator[TensorPair]:
    yield TensorPair(f"{group}/dense/vars/0", f"{module}.linear.weight", axes, joined)
    if has_bounds:
        for number, bound in enumerate(_BOUNDS):
            yield TensorPair(f"{group}/vars/{number}", f"{module}.{bound}")
