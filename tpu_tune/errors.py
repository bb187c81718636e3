"""The error for mistakes that a user can fix."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the CLI prints it and exits 2."""


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them all."""
    known = list(known)
    if near := difflib.get_close_matches(str(word), known, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(known)}."
