"""A plan: how the work of a step is laid over the fleet."""

from dataclasses import dataclass

from oddfleet.spec import stored
from oddfleet.spec.text import format_seconds, format_table


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The plan in force. It prints as a table, and `layout=plan` repeats it with its shares fixed."""

    layout: str
    shares: tuple[float, ...]
    """Each rank's fraction of the rows."""
    predicted_seconds: float | None = None
    """The time of a step. None until a step has been measured."""
    devices: tuple[str, ...] = ()
    """Each rank's device and host."""

    def __str__(self) -> str:
        time = f"{format_seconds(self.predicted_seconds)} a step" if self.predicted_seconds else "not measured yet"
        rows = [
            (rank, self.devices[rank] if rank < len(self.devices) else "", f"{share:.1%}" if share else "no rows")
            for rank, share in enumerate(self.shares)
        ]
        return f"Layout {self.layout}, predicted: {time}\n{format_table(('rank', 'device', 'share'), rows)}"


def plan_to_json(plan: Plan) -> str:
    return stored.to_json(plan, "plan", 1)
