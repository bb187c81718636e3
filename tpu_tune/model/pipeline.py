"""The schedule of an interleaved pipeline, and the schedules that a job allows."""

from dataclasses import dataclass

from tpu_tune.errors import UserError
from tpu_tune.sharding.division import divisors, nearest


@dataclass(frozen=True)
class Pipeline:
    """The blocks are cut into `stages · repeats` runs, which are dealt to the stages in turn.

    In one tick, every stage takes one microbatch through one of its runs and hands it to the next stage.
    """

    stages: int
    repeats: int
    microbatches: int

    def __str__(self) -> str:
        return (
            f"{self.microbatches} microbatches through {self.stages} stages of {self.repeats} virtual "
            f"stage(s) each, in {self.ticks} ticks; {self.idle_share:.0%} idle"
        )

    @property
    def busy_ticks(self) -> int:
        return self.microbatches * self.repeats

    @property
    def ticks(self) -> int:
        return self.busy_ticks + self.stages - 1

    @property
    def idle_share(self) -> float:
        return 1 - self.busy_ticks / self.ticks

    def runs(self, layers: int) -> list[range]:
        """The blocks of each run: all of the first stage's, then the second's, and so on."""
        length = layers // (self.stages * self.repeats)
        numbers = (r * self.stages + s for s in range(self.stages) for r in range(self.repeats))
        return [range(number * length, (number + 1) * length) for number in numbers]

    def order(self, layers: int) -> list[int]:
        """The block at each place of a stack that is split evenly over the stages."""
        return [block for run in self.runs(layers) for block in run]


def pipelines(
    layers: int, stages: int, rows: int, repeats: int | None, microbatches: int | None
) -> list[Pipeline]:
    """Those within what the user gave, for a pass that has `rows` for each device that splits rows."""
    possible = divisors(layers // stages), [stages * count for count in divisors(rows)]
    if repeats and repeats not in possible[0]:
        raise UserError(
            f"--virtual-stages {repeats} does not divide the {layers // stages} layers of a stage. The "
            f"nearest that do: {' and '.join(map(str, nearest(possible[0], repeats)))}."
        )
    if microbatches and microbatches not in possible[1]:
        raise UserError(
            f"--pipeline-microbatches {microbatches} must be a multiple of the {stages} stages, and divide "
            f"the {stages * rows} rows that they share in a pass. The nearest that do: "
            f"{' and '.join(map(str, nearest(possible[1], microbatches)))}."
        )
    return [
        Pipeline(stages, r, m)
        for r in ([repeats] if repeats else possible[0])
        for m in ([microbatches] if microbatches else possible[1])
    ]
