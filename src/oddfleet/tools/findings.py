"""What `oddfleet doctor` finds, as text and as JSON."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from oddfleet.config import stored
from oddfleet.config.version import __version__

_INDENT = 26


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["passed", "warning", "failed"]
    text: str
    fix: str = ""
    """Empty where the text has it."""
    facts: Any = None
    """For a bug report."""

    def __str__(self) -> str:
        body = f"{self.text}\nFix: {self.fix}" if self.fix else self.text
        head = f"{self.status.upper() if self.status == 'failed' else self.status:<9}{self.check}"
        return head.ljust(_INDENT) + textwrap.indent(body, " " * _INDENT).lstrip()


def summary(findings: Sequence[Finding]) -> str:
    if failed := [finding.check for finding in findings if finding.status == "failed"]:
        return f"These checks failed: {', '.join(failed)}."
    warned = [finding.check for finding in findings if finding.status == "warning"]
    return "No check failed." + (f" See the warnings on {' and '.join(warned)}." if warned else "")


def as_json(findings: Sequence[Finding]) -> str:
    return stored.to_json({"oddfleet": __version__, "checks": [*map(asdict, findings)]}, "doctor", 1).rstrip()
