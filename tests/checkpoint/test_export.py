import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import oddfleet
from oddfleet.checkpoint.export import export_checkpoint
from tests import hf_models as hf
from tests import mixtures, toy
from tests.exactness import models
from tests.ranks import distributed, rank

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


def by_default_loss(net, **options):
    return toy.trainer(net, None, **options)


def tensors_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def assert_same_logits(loaded, net, batch):
    inputs = {name: value.float() if value.is_floating_point() else value for name, value in batch.items()}
    toy.assert_close(loaded.eval()(**inputs).logits, net.eval()(**inputs).logits, 1e-5)


@pytest.mark.parametrize("name", ["mixtral", "vit", "gpt2"])
def test_both_exports_have_the_tensors_of_save_pretrained(tmp_path, name):
    make, batch = {**MODELS, "mixtral": (mixtures.mixtral, hf.text)}[name]
    net = make()
    folders = exported(by_default_loss(net), batch, tmp_path)
    net.save_pretrained(tmp_path / "theirs")
    for folder in folders:
        toy.assert_close(tensors_in(folder), tensors_in(tmp_path / "theirs"), 0)


@pytest.mark.parametrize("adapted", [False, True])
def test_compiled_blocks_load_as_they_were_trained(tmp_path, adapted):
    hf.llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    net = hf.lora(base) if adapted else base
    base.model.layers[0] = torch.compile(base.model.layers[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        for folder in exported(by_default_loss(net), hf.text, tmp_path):
            assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), net, hf.text(0))


def test_a_whole_model_replaces_an_adapter_whole(tmp_path):
    by_default_loss(hf.lora(hf.llama())).export(tmp_path)
    by_default_loss(net := hf.llama()).export(tmp_path, overwrite=True)
    assert not list(tmp_path.glob("adapter*"))
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), net, hf.text(0))


def adapted_resnet(folder, labels, **options):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    auto = transformers.AutoModelForImageClassification
    base = auto.from_pretrained(folder, num_labels=labels, ignore_mismatched_sizes=True)
    lora = peft.LoraConfig(r=2, target_modules=["convolution"], modules_to_save=["classifier"])
    return peft.get_peft_model(base, lora, **options).train()


def float_images(step):
    return hf.images(step) | {"pixel_values": hf.images(step)["pixel_values"].float() + 1}


@pytest.mark.parametrize(("labels", "layout"), [(3, "data"), (5, "data"), (5, "sharded")])
@distributed(2)
def test_an_adapter_holds_statistics_thawed_weights_and_a_new_head(tmp_path, labels, layout):
    net = adapted_resnet(tmp_path / f"base-{rank()}", labels)
    thawed = net.resnet.embedder.embedder.normalization.weight.requires_grad_()
    with by_default_loss(net, layout=layout) as trainer:
        trainer.step(float_images(0))
        thawed.requires_grad_(False)
        folders = exported(trainer, float_images, tmp_path)
    for folder in folders:
        assert (folder / "base").exists() == (labels != 3)
        for auto in (transformers.AutoModelForImageClassification, peft.AutoPeftModel):
            assert_same_logits(auto.from_pretrained(folder), net, float_images(0))
    if folders:
        export_checkpoint(tmp_path / "checkpoint", tmp_path / "merged", merge=True)
        merged = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "merged")
        assert_same_logits(merged, net, float_images(0))


def test_an_adapter_with_a_name_holds_the_statistics_too(tmp_path):
    net = adapted_resnet(tmp_path / "base", 3, adapter_name="mine")
    live, stored = exported(by_default_loss(net), float_images, tmp_path)
    for folder in (live / "mine", stored):
        assert_same_logits(peft.AutoPeftModel.from_pretrained(folder), net, float_images(0))


def test_an_adapter_holds_a_frozen_head_that_its_base_lacks(tmp_path):
    hf.masked_bert().bert.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "base")
    net = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["query"]))
    for folder in exported(by_default_loss(net), hf.text, tmp_path):
        for auto in (transformers.AutoModelForMaskedLM, peft.AutoPeftModel):
            assert_same_logits(auto.from_pretrained(folder), net, hf.text(0))


@pytest.mark.parametrize("layout", ["data", "sharded"])
@distributed(2)
def test_an_adapter_holds_the_frozen_weights_that_a_load_has_changed_and_no_others(tmp_path, layout):
    def adapted():
        return hf.lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"base-{rank()}"))

    hf.llama().save_pretrained(tmp_path / f"base-{rank()}")
    state = {key: value.clone() for key, value in adapted().state_dict().items()}
    changed = {key for key in state if key.endswith(("0.self_attn.q_proj.base_layer.weight", "model.norm.weight"))}
    for key in changed:
        state[key][-1] += 1  # In the last rank's shard alone.
    ways = {
        "state": lambda trainer: trainer.load_state_dict(state),
        "weights": lambda trainer: trainer.load(tmp_path / "state/checkpoint", only="weights"),
        "resumed": lambda trainer: trainer.load(tmp_path / "state/checkpoint"),
    }
    for name, load in ways.items():
        with by_default_loss(net := adapted(), layout=layout, shares=(1, 1)) as trainer:
            trainer.step(hf.text(0))
            load(trainer)
            folders = exported(trainer, hf.text, tmp_path / name)
        for folder in folders:
            keys = safetensors.torch.load_file(folder / "adapter_model.safetensors")
            assert {key for key in keys if "lora_" not in key} == changed
            for auto in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
                assert_same_logits(auto.from_pretrained(folder), net, hf.text(0))


def test_an_export_over_its_own_base_brings_a_new_one(tmp_path):
    by_default_loss(adapted_resnet(tmp_path / "base", 5)).export(tmp_path / "out")
    net = peft.AutoPeftModel.from_pretrained(tmp_path / "out", is_trainable=True)
    by_default_loss(net).export(tmp_path / "out", overwrite=True)
    assert_same_logits(peft.AutoPeftModel.from_pretrained(tmp_path / "out"), net, float_images(0))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["c_attn"], "use_dora": True},
        {"target_modules": ["c_attn"], "init_lora_weights": "pissa"},
        {"target_modules": ["c_attn", "lm_head"]},
        {"target_modules": ["c_attn"], "modules_to_save": ["lm_head"]},
    ],
)
def test_merging_needs_only_the_checkpoint_and_keeps_tied_weights_right(tmp_path, settings):
    net = peft.get_peft_model(hf.gpt2(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True, **settings))
    exported(by_default_loss(net), hf.text, tmp_path)
    names = export_checkpoint(tmp_path / "checkpoint", tmp_path / "merged", merge=True)
    assert names == ["config.json", "generation_config.json", "model.safetensors"]
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), net, hf.text(0))


def test_an_adapter_holds_a_frozen_weight_that_was_edited_by_hand(tmp_path):
    hf.llama().save_pretrained(tmp_path / "base")
    net = hf.lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    with by_default_loss(net) as trainer:
        trainer.step(hf.text(0))
        net.base_model.model.model.norm.weight.data.mul_(1.5)
        folders = exported(trainer, hf.text, tmp_path)
    for folder in folders:
        assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder), net, hf.text(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_holds_what_was_edited_before_the_trainer_had_it(tmp_path, dtype):
    hf.llama().float().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype).float()
    edited = {"model.embed_tokens.weight": 3, "model.layers.0.self_attn.q_proj.weight": 0}
    for name, row in edited.items():
        base.get_parameter(name).data[row] += 0.5
    net = hf.lora(base)
    with by_default_loss(net) as trainer:
        folders = exported(trainer, hf.text, tmp_path)
    for folder in folders:
        keys = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        assert len([key for key in keys if "lora_" not in key]) == len(edited)
        if dtype == torch.float32:
            assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder), net, hf.text(0))


def test_only_an_adapter_is_merged(tmp_path):
    toy.trainer().save(tmp_path / "checkpoint")
    with pytest.raises(oddfleet.Error, match="no adapter to merge"):
        export_checkpoint(tmp_path / "checkpoint", tmp_path / "out", merge=True)
