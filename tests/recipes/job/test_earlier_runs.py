"""A run that the first release began goes on with the rows that it began with."""

import re

import pytest

from oddfleet.recipes.job import run
from tests.recipes.job.running import job, losses, terminate
from tests.recipes.tasks.test_pretrained import TEMPLATE, gpt2, save_tokenizer  # noqa: F401

# ruff: noqa: F811  Imported fixtures are named again as arguments.

LATER_KEYS = "all_files|length|overflow|flip|lora_dropout|samples|wandb"


def stopped_as_then(folder, **flags):
    """That release mirrored images, split conversations, and stored neither that nor a default length."""
    job(folder, at={2: terminate}, **flags)
    config = folder / "config.toml"
    config.write_text(re.sub(rf"(?m)^({LATER_KEYS}) = .*\n", "", config.read_text()))


@pytest.mark.parametrize("kind", ["images", "conversations"])
def test_it_resumes_with_the_same_losses(tmp_path, image_folder, chat_file, kind):
    chat_file.write_text(chat_file.read_text().replace("the question", "a long question " * 9))
    flags = {"data": chat_file, "length": 64} if kind == "conversations" else {"data": image_folder, "model": "mlp"}
    flags |= {"steps": 4, "flip": True, "overflow": "split"}
    stopped_as_then(tmp_path / "run", **flags)
    job(tmp_path / "run", resume=True)
    assert losses(tmp_path / "run") == losses(job(tmp_path / "whole", **flags).folder)


def test_it_resumes_though_a_templates_marks_now_give_other_labels(tmp_path, chat_file, gpt2, monkeypatch):
    save_tokenizer(gpt2, TEMPLATE)
    with monkeypatch.context() as patch:
        patch.setattr(run, "describe_data", lambda *_: "2 rows with checksum 00000000")
        stopped_as_then(tmp_path / "run", model=str(gpt2), data=chat_file, length=32, overflow="split", steps=4)
    with pytest.warns(UserWarning, match="other rows than when this run began"):
        assert job(tmp_path / "run", resume=True).steps == 4
