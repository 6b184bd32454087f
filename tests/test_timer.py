import pytest
import torch

from oddfleet.timer import Timeline


class Transfer:
    """As one of Gloo's, whose future tells its end; of NCCL's, whose future is done at once; or with no future."""

    def __init__(self, future):
        self.completed, self.future = False, None if future == "none" else torch.futures.Future()
        if future == "at once":
            self.future.set_result(None)

    def get_future(self):
        if self.future is None:
            raise RuntimeError("not implemented")
        return self.future

    def is_completed(self):
        return self.completed

    def complete(self):
        self.completed = True
        if self.future is not None and not self.future.done():
            self.future.set_result(None)


@pytest.mark.parametrize("future", ["at the end", "at once", "none"])
def test_a_transfer_ends_when_it_has_completed(future):
    timeline, quick, endless = Timeline(), Transfer(future), Transfer(future)
    timeline.start(torch.device("cpu"))
    timeline.transfer("a lane", "quick", quick, 8)
    timeline.transfer("a lane", "endless", endless, 8)
    for name in ("before", "during", "after"):
        with timeline.span(name):
            if name == "during":
                quick.complete()
    spans = {span.name: span for span in timeline.stop()}
    assert spans["quick"].start <= spans["before"].start <= spans["during"].start <= spans["quick"].end
    assert spans["quick"].end <= spans["after"].start
    assert [name for name, span in spans.items() if "unfinished" in span.args] == ["endless"]


def test_observers_hear_of_spans_that_nobody_records():
    timeline, heard = Timeline(), []
    timeline.observers.append(lambda *told: heard.append(told))
    with timeline.span("F", microbatch=3):
        pass
    assert (heard, timeline.stop()) == ([("F", {"microbatch": 3})], [])
