import pytest
import torch
from safetensors.torch import load_file

from oddfleet.config.errors import Error
from oddfleet.recipes.job import run
from oddfleet.recipes.job.optimizers import normalise_filters
from oddfleet.recipes.tasks.load import load_task
from tests.ranks import distributed
from tests.recipes.job.running import job

FLAGS = {"model": "resnet20", "steps": 2, "batch_size": 8, "optimizer": "sgd", "unit_filters": True}


def assert_unit(tensors):
    norms = torch.cat([weight.flatten(1).norm(dim=1) for weight in tensors if weight.dim() == 4])
    torch.testing.assert_close(norms, torch.ones_like(norms))


def test_exported_filters_have_unit_norm(tmp_path, image_folder):
    assert_unit(load_file(job(tmp_path / "run", image_folder, **FLAGS).weights / "model.safetensors").values())


@distributed(2)
def test_under_gossip_every_training_pass_sees_unit_filters(tmp_path, image_folder):
    passes = []

    def watched(options):
        task = load_task(options)
        task.model.register_forward_pre_hook(
            lambda m, _: passes.append(assert_unit(m.parameters())) if m.training else None
        )
        return task

    run.load_task = watched
    job(tmp_path / "run", image_folder, sync="gossip", shares="1,1", **FLAGS)
    assert len(passes) >= 2


def test_a_filter_of_zeros_stays_so():
    weight = torch.tensor([[[0.0, 0.0]], [[3.0, 4.0]]])
    normalise_filters([weight])
    torch.testing.assert_close(weight, torch.tensor([[[0.0, 0.0]], [[0.6, 0.8]]]))


def test_a_model_with_no_convolution_is_refused(tmp_path, text_file):
    with pytest.raises(Error, match="--unit-filters needs a convolution"):
        job(tmp_path / "run", text_file, unit_filters=True)
