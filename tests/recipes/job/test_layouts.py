"""The job under layouts that split the model, where it may touch no weight itself."""

import pytest
import torch
from safetensors.torch import load_file

from oddfleet.recipes.job import run
from oddfleet.recipes.tasks.load import load_task
from tests.ranks import distributed, rank
from tests.recipes.job.running import job, losses
from tests.recipes.job.test_filters import assert_unit
from tests.recipes.tasks.test_pretrained import SMALL, gpt2, transformers  # noqa: F401

# ruff: noqa: F811  Imported fixtures are named again as arguments.

FLAGS = {"steps": 2, "batch_size": 6, "optimizer": "sgd", "lr": 0.01, "schedule": "constant"}
ON_TWO = FLAGS | {"shares": "2,1"}


def noting_devices():
    """Where the largest parameter of each model was built."""
    devices = []

    def watched(options):
        task = load_task(options)
        devices.append(max(task.model.parameters(), key=torch.numel).device.type)
        return task

    run.load_task = watched
    return devices


def assert_alike(summary, expected):
    torch.testing.assert_close([summary.train, summary.eval], [expected.train, expected.eval], rtol=1e-4, atol=0)
    assert summary.sample == expected.sample


@distributed(2)
def test_a_preset_is_built_without_values_and_trains_as_under_data(tmp_path, text_file):
    devices = noting_devices()
    for model, layouts in {"gpt": ["sharded", "pipeline"], "moe": ["experts"]}.items():
        expected = job(tmp_path / model, text_file, model=model, layout="data", **ON_TWO)
        for layout in layouts:
            summary = job(tmp_path / layout, text_file, model=model, layout=layout, memory="4GB,3GB", **ON_TWO)
            assert_alike(summary, expected)
            assert devices[-1] == "meta"
            if rank() == 0:
                torch.testing.assert_close(*(load_file(s.weights / "model.safetensors") for s in (summary, expected)))


@distributed(2)
def test_a_pretrained_model_is_filled_from_its_files_and_resumes_under_another_layout(tmp_path, text_file, gpt2):
    devices = noting_devices()
    flags = ON_TWO | {"model": str(gpt2), "lora": 2, "gradient_checkpointing": True}
    job(tmp_path / "data", text_file, layout="data", **flags)
    first = job(tmp_path / "split", text_file, layout="pipeline", **flags)
    assert losses(tmp_path / "split")[0][1] == pytest.approx(losses(tmp_path / "data")[0][1], rel=1e-5)
    assert job(tmp_path / "split", resume=True, layout="sharded").eval == pytest.approx(first.eval, rel=1e-5)
    assert devices == ["cpu", "meta", "meta"]
    assert (first.weights / "adapter_model.safetensors").exists()


@distributed(2)
def test_conversations_train_and_are_sampled_alike_under_every_layout(tmp_path, chat_file, gpt2):
    flags = FLAGS | {"model": str(gpt2), "data": chat_file, "length": None, "batch_size": 2, "eval_every": 1}
    expected = job(tmp_path / "data", layout="data", **flags)
    for layout in ("pipeline", "sharded", "spmd"):
        assert_alike(job(tmp_path / layout, layout=layout, **flags), expected)


@pytest.mark.filterwarnings("ignore:classifier")
def test_a_pretrained_classifier_on_the_meta_device_gets_a_new_head(tmp_path, image_folder):
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=5, **SMALL)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    flags = FLAGS | {"lr": 1e-12, "model": str(tmp_path / "vit"), "layout": "sharded"}
    summary = job(tmp_path / "run", image_folder, **flags)
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path / "vit", summary.weights))
    assert after.pop("classifier.weight").shape == (len(after.pop("classifier.bias")), 8) == (2, 8)
    torch.testing.assert_close(after, {name: before[name] for name in after})


@pytest.mark.filterwarnings("ignore:The sync")
@distributed(2)
def test_filters_keep_unit_norm_and_syncs_are_compared(tmp_path, text_file, image_folder):
    summary = job(tmp_path / "filters", image_folder, model="vit", layout="sharded", unit_filters=True, **ON_TWO)
    assert_unit(load_file(summary.weights / "model.safetensors").values())
    result = job(tmp_path / "syncs", text_file, layout="sharded:replicas=2", sync=["exact", "gossip"], **FLAGS)
    assert [each.status for each in result.runs] == ["finished"] * 2
