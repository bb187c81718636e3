"""Compiles with our options, and without any that this version of the compiler rejects on this chip."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax

Options = Mapping[str, int | str]
Program = TypeVar("Program")


def with_accepted_options(
    compile_with: Callable[[Options], Program], options: Options
) -> tuple[Program, str | None]:
    """The program, and a sentence for the user if it had to do without some of `options`.

    They only tune speed. An error that names none of them may still come from one, so all are then left out.
    """
    kept, reasons = dict(options), []
    while True:
        try:
            program = compile_with(kept)
            break
        except jax.errors.JaxRuntimeError as error:
            if not kept or is_out_of_memory(error):
                raise
            named = kept.keys() & re.findall(r"\w+", str(error))
            kept = {name: value for name, value in kept.items() if named and name not in named}
            reasons.append(str(error).partition("\n")[0][:200])
    if not reasons:
        return program, None
    dropped = ", ".join(name for name in options if name not in kept)
    return program, (
        f"the compiler rejected an option ({reasons[0]}), so it compiled without {dropped}. The results are "
        "the same, but a step may be slower than planned."
    )


def is_out_of_memory(error: Exception) -> bool:
    """A kernel that lacks vector memory gives the same code, but no setting of the user's would help."""
    return "RESOURCE_EXHAUSTED" in str(error) and "vmem" not in str(error)[:200].lower()
