"""`oddfleet train` on GPUs."""

import torch

from tests.ranks import distributed, rank
from tests.recipes.job.running import job
from tests.recipes.tasks.conftest import text_file  # noqa: F401
from tests.recipes.tasks.test_pretrained import gpt2  # noqa: F401

# ruff: noqa: F811  Imported fixtures are named again as arguments.


@distributed("cuda:0,cuda:1,cpu")
def test_lora_on_two_gpus_and_a_cpu_resumes_and_exports(tmp_path, text_file, gpt2):
    flags = {"model": str(gpt2), "lora": 2, "batch_size": 6, "schedule": "constant", "shares": "2,2,1", "samples": 0}
    whole = job(tmp_path / "whole", text_file, steps=4, **flags)
    job(tmp_path / "halves", text_file, steps=2, **flags)
    resumed = job(tmp_path / "halves", resume=True, steps=4)
    torch.testing.assert_close(resumed.eval, whole.eval, rtol=1e-6, atol=0)
    assert rank() or (tmp_path / "halves/model/adapter_model.safetensors").is_file()
