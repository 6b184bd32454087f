"""Verifying a script on the ranks of this machine."""

import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from oddfleet.launch.local import run_local
from oddfleet.verify.check import verify
from oddfleet.verify.record import Orders, Run
from oddfleet.verify.verdict import Verdict

_PURPOSES = {
    "alone": "alone",
    "fleet": "on {ranks} ranks",
    "spread": "on {ranks} ranks, with a share for each",
    "nudged": "alone again, to see what rounding does",
}


def verify_script(
    program: Sequence[str], orders: Orders, devices: Sequence[str], backend: str | None, debug: bool = False
) -> Verdict:
    """`program` is the script and its arguments. Alone, it runs on the first of `devices`."""
    began = time.time()
    with tempfile.TemporaryDirectory(prefix="oddfleet-verify-") as scratch:

        def launch(orders: Orders) -> tuple[Run, str]:
            print(f"Running {program[0]} {_PURPOSES[orders.role].format(ranks=orders.ranks)}.", file=sys.stderr)
            (folder := Path(scratch, orders.role)).mkdir()
            arguments = [str(folder), repr(began), json.dumps(dataclasses.asdict(orders)), *program]
            outcome = run_local(["-m", "oddfleet.verify.rank", *arguments], devices[: orders.ranks], backend=backend)
            if outcome.status and not outcome.failure:
                sys.exit(outcome.status)  # Stopped by a signal.
            return Run(folder), outcome.failure.describe(debug) if outcome.failure else ""

        return verify(launch, orders)
