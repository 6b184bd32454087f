import json
import pickle
import shutil

import pytest
import torch
from PIL import Image

from oddfleet.config.errors import Error
from tests.recipes.tasks.running import batch_of, load, losses_while_training, sample


def test_a_classifier_learns_and_reports_accuracy(image_folder):
    task = load("MLP", image_folder)
    losses_while_training(task, steps=5)
    loss = task.loss(task.model, batch_of(task, task.held_out))
    assert (loss.count, loss.metrics["accuracy"]) == (4, 1)
    assert sample(task) is None


def test_a_tenth_of_each_class_is_held_out(image_folder):
    task = load("ResNet-20", image_folder, augment=False)
    (train, _), (held_out, labels) = batch_of(task, task.train), batch_of(task, task.held_out)
    assert labels.tolist() == [0, 0, 1, 1]
    assert len(torch.cat([train, held_out]).unique(dim=0)) == 40


def test_images_are_normalised_as_the_saved_file_says(image_folder, tmp_path):
    task = load("mlp", image_folder, augment=False)
    images, _ = batch_of(task, task.train)
    task.save_assets(tmp_path)
    saved = json.loads((tmp_path / "images.json").read_text())
    assert images.shape == (36, 3, 12, 12)
    assert (images.mean().item(), images.std().item()) == pytest.approx((0, 1), abs=0.01)
    assert (saved["classes"], saved["size"]) == (["dark", "light"], 12)
    assert saved["mean"] == pytest.approx([0.5] * 3, abs=0.02)


@pytest.mark.parametrize("size", [12, 80])
def test_augmentation_follows_the_global_generator_also_in_a_worker(image_folder, size):
    task = load("resnet20", image_folder, image_size=size)

    def draw(rows, seed):
        torch.manual_seed(seed)
        return rows[0][0]

    assert draw(task.train, 0).shape == (3, size, size)
    assert torch.equal(draw(task.train, 0), draw(pickle.loads(pickle.dumps(task.train)), 0))
    assert len(torch.stack([draw(task.train, seed) for seed in range(10)]).unique(dim=0)) > 4
    assert torch.equal(draw(task.held_out, 0), draw(task.held_out, 1))


def test_held_out_classes_are_matched_by_name(image_folder, tmp_path):
    shutil.copytree(image_folder / "light", tmp_path / "other" / "light")
    task = load("mlp", image_folder, eval_data=str(tmp_path / "other"))
    assert (len(task.train), batch_of(task, task.held_out)[1].tolist()) == (40, [1] * 20)
    (tmp_path / "other" / "light").rename(tmp_path / "other" / "grey")
    with pytest.raises(Error, match="the class `grey`"):
        load("mlp", image_folder, eval_data=str(tmp_path / "other"))


def test_data_that_is_not_several_classes_of_images_is_refused(image_folder, text_file):
    with pytest.raises(Error, match="needs --data"):
        load("vit")
    with pytest.raises(Error, match="holds no labelled images"):
        load("vit", text_file)
    with pytest.raises(Error, match="choose an image model"):
        load("gpt", image_folder)
    shutil.rmtree(image_folder / "dark")
    with pytest.raises(Error, match="of one class, `light`"):
        load("vit", image_folder)


@pytest.mark.parametrize("flip", [False, True])
def test_left_and_right_stay_unless_flipping_is_asked_for(tmp_path, flip):
    for name in ("left/a.png", "left/b.png", "right/a.png", "right/b.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.linear_gradient("L").resize((20, 20)).rotate(90).save(tmp_path / name)
    rows = load("mlp", tmp_path, flip=flip).train
    images = [rows[0][0] for _ in range(20)]
    assert {bool(image[0, 10, 5] < image[0, 10, 15]) for image in images} == {True, not flip}
