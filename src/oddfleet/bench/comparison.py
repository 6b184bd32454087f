"""The figures of one benchmark, from the rounds' times to a table or JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from oddfleet.spec import stored
from oddfleet.spec.text import format_seconds, format_table

ALONE, LIMIT = "alone", "limit"


@dataclass(frozen=True)
class Comparison:
    model: str
    parameters: int
    rows: int
    length: int | None
    backend: str
    devices: tuple[str, ...]
    seconds: dict[str, float]
    """A step of each contender, of `alone` and of `limit`."""

    def to_json(self) -> str:
        return stored.to_json(self, "bench", 1)

    def __str__(self) -> str:
        shape = f"{self.rows} rows" + (f" of {self.length} tokens" if self.length else "")
        title = f"{self.model}, {self.parameters:,} parameters, {shape}, on {', '.join(self.devices)} ({self.backend})"
        rows = [
            (name, format_seconds(seconds), f"{self.seconds[LIMIT] / seconds:.0%}")
            for name, seconds in self.seconds.items()
        ]
        return f"{title}\n\n{format_table(('contender', 'step', 'of the limit'), rows)}"


def summarize(times_by_rank: Sequence[Mapping[str, Sequence[float]]]) -> dict[str, float]:
    """The median step of each contender on the main rank, `alone` on the fastest rank, and `limit`.

    The limit is the step with the work split perfectly and free links: the ranks' speeds alone add up.
    """
    alone = [median(times[ALONE]) for times in times_by_rank]
    together = {name: median(rounds) for name, rounds in times_by_rank[0].items() if name != ALONE}
    return together | {ALONE: min(alone), LIMIT: 1 / sum(1 / seconds for seconds in alone)}
