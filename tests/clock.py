"""Winding a rank's clocks on, so that a test sets how long things take, and the machine's own speed has no say."""

import time

_CLOCKS = {name: getattr(time, name) for name in ("monotonic", "perf_counter", "thread_time")}
_wound = 0.0


def wind(seconds):
    """For the rest of this process's life, so only on a rank. Real time goes on too, so take many seconds."""
    global _wound
    _wound += seconds
    for name, real in _CLOCKS.items():
        setattr(time, name, lambda real=real: real() + _wound)
