"""Which sizes of a mesh axis divide a count."""

from tpu_tune.errors import UserError


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def nearest(valid: list[int], wanted: int) -> list[int]:
    """Of the ascending sizes `valid`, the next below `wanted` and the next above it."""
    return [n for n in valid if n < wanted][-1:] + [n for n in valid if n > wanted][:1]


def check_axis(axis: str, size: int, count: int, things: str, fewest: int = 1) -> None:
    """Each device of the axis must hold the same number of whole `things`."""
    if count % size == 0:
        return
    below = count // size * size
    sizes = " and ".join(f"{axis}={valid}" for valid in nearest(divisors(count), size))
    counts = " or ".join(str(valid) for valid in (below, below + size) if valid >= fewest)
    raise UserError(
        f"The mesh axis {axis}={size} does not divide {count} {things}. The nearest valid sizes are "
        f"{sizes}; {axis}={size} would take {counts} {things}."
    )
