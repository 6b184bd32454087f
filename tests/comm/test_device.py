import time

import torch

from oddfleet.timer import both_clocks


def test_the_wall_counts_a_pause_inside_the_other_clock(monkeypatch):
    """Reading a thread's clock is a system call, and that is where a shared core is taken away."""
    wall = [0.0]

    def thread_time():
        wall[0] += 1
        return 0.0

    monkeypatch.setattr(time, "perf_counter", lambda: wall[0])
    monkeypatch.setattr(time, "thread_time", thread_time)
    assert both_clocks(lambda: None, torch.device("cpu")) == (2, 0)
