"""A plan: how the work of a step is laid over the fleet."""

from dataclasses import dataclass

from oddfleet.spec import stored
from oddfleet.spec.text import format_seconds, format_table


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The plan in force. It prints as a table, and `layout=plan` repeats it with its shares fixed."""

    layout: str
    shares: tuple[float, ...]
    """Each rank's fraction of the work."""
    predicted_seconds: float | None = None
    """The time of a step. None until a step has been measured."""
    devices: tuple[str, ...] = ()
    """Each rank's device and host."""
    options: str = ""
    """The layout's, as they follow its name."""
    details: str = ""
    """What the layout decided, such as its stages."""

    def __str__(self) -> str:
        time = f"{format_seconds(self.predicted_seconds)} a step" if self.predicted_seconds else "not measured yet"
        rows = [
            (rank, self.devices[rank] if rank < len(self.devices) else "", f"{share:.1%}" if share else "no rows")
            for rank, share in enumerate(self.shares)
        ]
        title = f"Layout {self.layout}{':' * bool(self.options)}{self.options}, predicted: {time}"
        return "\n".join(filter(None, [title, format_table(("rank", "device", "share"), rows), self.details]))


def plan_to_json(plan: Plan) -> str:
    return stored.to_json(plan, "plan", 1)
