"""What `data clean` did."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tpu_tune.console.display import ShownAsTable, Table


@dataclass(frozen=True, repr=False)
class Report(ShownAsTable):
    output: str
    details: str
    """The file that lists each removed or redacted row, with the reason."""
    read: int
    kept: int
    removed: dict[str, int]
    """By stage, in the order in which they ran."""
    first_reasons: dict[str, str]
    redacted: dict[str, int]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def table(self) -> Table:
        redacted = ", ".join(f"{count:,} {kind}" for kind, count in self.redacted.items())
        return Table(
            f"Kept {self.kept:,} of {self.read:,} rows in {self.output}",
            ("Stage", "Removed", "Reason for the first"),
            [(stage, f"{n:,}", self.first_reasons.get(stage, "")) for stage, n in self.removed.items()],
            [*[f"Redacted: {redacted}."] * bool(redacted), f"{self.details} has each row and its reason."],
        )
