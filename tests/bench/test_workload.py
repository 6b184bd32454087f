import pytest
import torch

from oddfleet.bench.workload import loss, make_workload


@pytest.mark.parametrize("name", ["gpt", "lstm", "resnet20", "vit"])
def test_every_contender_gets_the_same_model_and_batch(name):
    workload = make_workload(name, rows=2, length=4)
    first, again, later = (loss(workload.model(), workload.batch(step)) for step in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, later)
    assert workload.count_parameters() == sum(parameter.numel() for parameter in workload.model().parameters())
