"""Compiles with our options, and without any that this version of the compiler rejects on this chip."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax

from tpu_tune.sharding.devices import is_out_of_memory

Options = Mapping[str, int | str]
Program = TypeVar("Program")


def with_accepted_options(
    compile_with: Callable[[Options], Program], options: Options
) -> tuple[Program, str | None]:
    """The program, and a sentence for the user if it had to do without some of `options`.

    The options only tune speed. If an error names some, those are dropped. An error that names none may still
    come from one, so all but the first are dropped, and then the first, which should matter most.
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
            suspects = named or list(kept)[1:] or list(kept)
            kept = {name: value for name, value in kept.items() if name not in suspects}
            reasons.append(str(error).partition("\n")[0][:200])
    if not reasons:
        return program, None
    dropped = ", ".join(name for name in options if name not in kept)
    return program, (
        f"the compiler failed with tpu-tune's options ({reasons[0]}), so it compiled without {dropped}. The "
        "results are the same, but a step may be slower than planned."
    )
