import pytest
import torch

from oddfleet.comm.coroutines import Job
from oddfleet.config.settings import parse_sync
from oddfleet.sync.reducers.error_feedback import Feedback
from oddfleet.sync.reducers.registry import make_reducer
from tests.sync.reducers.test_rules import matrix, ranks


def feedback(group, sync, *, of_gradients=True):
    return Feedback(options := parse_sync(sync), make_reducer(options), group, of_gradients=of_gradients)


def step(group, feedback, seed):
    feedback.begin(0, 1.0)
    estimate = Job(group, feedback.reduce({"w": matrix(seed, 3, 100)})).finish()["w"]
    feedback.commit()
    return estimate


@pytest.mark.parametrize(
    ("name", "for_gradients", "for_weights"),
    [
        ("topk", "fraction=0.2", "fraction=0.05"),
        ("globaltopk", "fraction=0.1", "fraction=0.05"),
        ("randomblock", "fraction=0.5", "fraction=0.25"),
        ("randomrank", "rank=64", "rank=32"),
    ],
)
def test_gradients_and_weights_have_defaults_of_their_own_also_on_resuming(name, for_gradients, for_weights):
    with ranks() as group:
        for of_gradients, given in {True: for_gradients, False: for_weights}.items():
            by_default, spelt = feedback(group, name, of_gradients=of_gradients), feedback(group, f"{name}:{given}")
            assert torch.equal(step(group, by_default, 0), step(group, spelt, 0))

            resumed = feedback(group, name, of_gradients=of_gradients)
            resumed.load_state_dict(by_default.state_dict())
            assert torch.equal(step(group, resumed, 1), step(group, spelt, 1))
