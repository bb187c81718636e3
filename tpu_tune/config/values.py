"""Types of settings."""

import re
from typing import Literal

Step = int | Literal["best"]
Simulation = int | str
"""A number of plain CPU devices, or the name of a TPU slice."""


class Duration(str):
    """Such as 8h, 90m or 1h30m."""

    @property
    def seconds(self) -> float:
        return sum(
            float(n) * {"d": 86400, "h": 3600, "m": 60, "s": 1}[u]
            for n, u in re.findall(r"([\d.]+)(\w)", self)
        )


class Sources(tuple[str, ...]):
    """Names of data. Its flag is repeated for several, since a path may hold any separator."""
