"""The schedule of an interleaved pipeline."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pipeline:
    """The layers are cut into `stages · repeats` virtual stages, which go to the stages in turn.

    In one tick, every stage takes one microbatch through one of its virtual stages and hands it on.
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

    def virtual_stages(self, layers: int) -> list[range]:
        """The layers of each: all of the first stage's, then the second's, and so on."""
        length = layers // (self.stages * self.repeats)
        numbers = (r * self.stages + s for s in range(self.stages) for r in range(self.repeats))
        return [range(number * length, (number + 1) * length) for number in numbers]

    def order(self, layers: int) -> list[int]:
        """The layer at each place of a stack that is split evenly over the stages."""
        return [layer for part in self.virtual_stages(layers) for layer in part]
