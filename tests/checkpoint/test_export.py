import peft
import pytest
import safetensors.torch
import torch
from torch import nn

import oddfleet
from oddfleet.checkpoint.export import export_checkpoint
from tests import hf_models as hf
from tests import toy
from tests.exactness import models
from tests.ranks import distributed

MODELS = {
    "gpt2": (hf.gpt2, hf.text),
    "llama": (hf.llama, hf.text),
    "masked bert": (hf.masked_bert, hf.text),
    "t5": (hf.t5, hf.text),
    "vit": (hf.vit, hf.images),
}


def exported(trainer, batch, folder, weights=None):
    """Two folders, from the live model and from a checkpoint, on the main rank."""
    for step in range(2):
        trainer.step(batch(step))
    trainer.export(folder / "live", weights=weights)
    trainer.save(folder / "checkpoint")
    if not trainer.is_main:
        return []
    export_checkpoint(folder / "checkpoint", folder / "stored", average=bool(weights))
    return [folder / "live", folder / "stored"]


@pytest.mark.parametrize("name", MODELS)
@distributed(2)
def test_transformers_reads_an_export_with_no_key_missing(tmp_path, name):
    make, batch = MODELS[name]
    net = make()
    for folder in exported(toy.trainer(net, None), batch, tmp_path):
        loaded, report = type(net).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert len(list(loaded.parameters())) == len(list(net.parameters()))
        toy.assert_close(loaded.state_dict(), net.state_dict(), 0)


@distributed(2)
def test_peft_reads_exported_adapters(tmp_path):
    def base():
        torch.manual_seed(0)
        return hf.gpt2()

    net = hf.lora(base())
    for folder in exported(toy.trainer(net, None), hf.text, tmp_path):
        assert len(safetensors.torch.load_file(folder / "adapter_model.safetensors")) == 4
        toy.assert_close(peft.PeftModel.from_pretrained(base(), folder).state_dict(), net.state_dict(), 0)


@distributed(2)
def test_plain_pytorch_reads_tied_weights_and_buffers_also_of_a_compiled_model(tmp_path):
    def make():
        return nn.Sequential(models.Language(), nn.BatchNorm1d(3))

    def batch(step):
        return torch.arange(12).view(4, 3) % (7 + step)

    net = torch.compile(make(), backend="eager")
    trainer = toy.trainer(net, lambda m, b: m(b).sin().mean(), ema=0.5, shares=(1, 1))
    for weights in (None, "ema"):
        folders = exported(trainer, batch, tmp_path / str(weights), weights)
        expected = trainer.state_dict(weights=weights)
        for folder in folders:
            (loaded := make()).load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
            toy.assert_close(loaded.state_dict(), expected, 0)


def test_an_average_that_was_never_kept_is_refused(tmp_path):
    toy.trainer().save(tmp_path)
    with pytest.raises(oddfleet.Error, match="holds no average"):
        export_checkpoint(tmp_path, tmp_path / "out", average=True)
