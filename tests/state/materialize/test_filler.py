"""Models on the meta device get the values that loading or building them in the ordinary way gives."""

import copy
import fnmatch
import json
import shutil
import warnings

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from oddfleet import Error, Trainer
from oddfleet.comm.connect import connect
from oddfleet.recipes.models.language import GPT, LSTM
from oddfleet.recipes.models.vision import ResNet
from oddfleet.state.materialize.filler import Filler
from oddfleet.state.shard import whole_box
from tests import hf_models
from tests.ranks import distributed, rank


def on_meta(build):
    with torch.device("meta"):
        return build()


def filled(model, weights=None, init=None, boxes=lambda shape: [whole_box(shape)]):
    """The values of the parameters' boxes, and the buffers."""
    with connect(60, None) as group, group.call("fill"):
        filler = Filler(group, model, weights, init)
        wanted = {name: boxes(p.shape) for name, p in model.named_parameters() if name in filler.names}
        return tensors_of(model) | {name: value for name, _, value in filler.fill(wanted)}


def tensors_of(model):
    return {name: tensor.detach() for name, tensor in [*model.named_parameters(), *model.named_buffers()]}


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=11, vocab_size=32))


def gpt():
    return GPT(32, 8, layers=2, heads=2, width=16)


def fresh_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.layer = nn.Linear(4, 4)


BUILDERS = {
    "gpt": gpt,
    "lstm": lambda: LSTM(32, layers=2, width=16, dropout=0),
    "resnet": lambda: ResNet(3, 8, 40, width=8, depths=(1, 1)),
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 32),
    "gpt2": hf_models.gpt2,
    "llama": hf_models.llama,
    "bert": hf_models.masked_bert,
    "t5": hf_models.t5,
    "vit": hf_models.vit,
    "mixtral": mixtral,
    "lora": lambda: fresh_lora(hf_models.llama()),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_first_values_are_like_those_of_an_ordinary_model(name):
    torch.manual_seed(0)
    expected, values = tensors_of(BUILDERS[name]()), filled(on_meta(BUILDERS[name]))
    assert values.keys() == expected.keys()
    for key, value in values.items():
        if not value.is_floating_point() or expected[key].unique().numel() == 1 or "inv_freq" in key:
            assert torch.equal(value, expected[key]), key
        elif value.numel() >= 128:
            assert value.std().item() == pytest.approx(expected[key].std().item(), rel=0.3), key


def test_first_values_are_those_of_the_seed_whatever_boxes_are_asked_for():
    def values(seed, **options):
        torch.manual_seed(seed)
        return filled(on_meta(gpt), **options)

    whole = values(0)
    torch.manual_seed(0)
    torch.testing.assert_close(whole, tensors_of(gpt()), rtol=0, atol=0)
    lower = values(0, boxes=lambda shape: [((5, shape[0]), *whole_box(shape[1:]))] if shape[0] == 32 else [])
    assert all(torch.equal(lower[name], value[5:]) for name, value in whole.items() if len(value) == 32)
    assert not torch.equal(whole["head.weight"], values(1)["head.weight"])
    assert not torch.equal(values(0)["head.weight"], filled(on_meta(gpt))["head.weight"])


def test_init_works_like_apply_and_spares_tensors_that_have_values():
    model = nn.Sequential(on_meta(Scaled), nn.Linear(4, 4))
    before, parameters = copy.deepcopy(model[1].state_dict()), list(model.parameters())

    def init(module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.weight, 2)
        if isinstance(module, Scaled):
            module.scale.data = torch.arange(4.0)
            module.layer.weight.mul_(3)

    values = filled(model, init=init)
    assert values["0.scale"].tolist() == [0, 1, 2, 3]
    assert values["0.layer.weight"].unique().tolist() == [6]
    torch.testing.assert_close(model[1].state_dict(), before, rtol=0, atol=0)
    assert all(now is then and now.requires_grad for now, then in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "mixtral"])
def test_pretrained_weights_load_from_shards_in_another_dtype(name, tmp_path):
    model = BUILDERS[name]()
    model.save_pretrained(tmp_path, max_shard_size="8kB")
    values = filled(on_meta(BUILDERS[name]).double(), tmp_path)
    torch.testing.assert_close(values, tensors_of(model.double()), rtol=0, atol=0)


def test_a_base_model_fills_one_with_adapters_and_a_new_head(tmp_path):
    base = hf_models.llama().model
    base.save_pretrained(tmp_path)
    model = fresh_lora(on_meta(lambda: hf.LlamaForSequenceClassification(base.config)), task_type="SEQ_CLS")
    with pytest.warns(UserWarning, match="score.*start afresh"):
        values = filled(model, str(tmp_path))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    assert torch.equal(values[f"{layer}.base_layer.weight"], base.layers[0].self_attn.q_proj.weight)
    assert values[f"{layer}.lora_A.default.weight"].any()
    assert not values[f"{layer}.lora_B.default.weight"].any()


def test_a_hub_name_is_found_in_the_cache(tmp_path, monkeypatch):
    model, repository = hf_models.gpt2(), tmp_path / "models--someone--tiny"
    model.save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.testing.assert_close(filled(on_meta(hf_models.gpt2), "someone/tiny"), tensors_of(model), rtol=0, atol=0)
    with pytest.raises(Error, match="someone/other are on no rank's disk"):
        filled(on_meta(hf_models.gpt2), "someone/other")


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "own.safetensors.index.json"])
def test_the_files_that_from_pretrained_would_fetch_are_fetched_and_no_others(tmp_path, monkeypatch, index):
    model, hub, cache = hf_models.llama(), tmp_path / "hub", tmp_path / "cache"
    model.save_pretrained(hub, max_shard_size="8kB")
    model.config.transformers_weights = index if index.startswith("own") else None
    (hub / "config.json").write_text(json.dumps({"transformers_weights": model.config.transformers_weights}))
    for shard in hub.glob("model-*"):
        shard.rename(hub / shard.name.replace("model-", "model.safetensors-"))
    listed = (hub / "model.safetensors.index.json").rename(hub / index)
    listed.write_text(listed.read_text().replace("model-", "model.safetensors-"))
    (hub / "consolidated.safetensors").touch()

    def download(name, allow_patterns, local_files_only):
        cache.mkdir(exist_ok=True)
        for file in [] if local_files_only else hub.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    torch.testing.assert_close(filled(on_meta(hf_models.llama), "someone/tiny"), tensors_of(model), rtol=0, atol=0)
    assert not (cache / "consolidated.safetensors").exists()


@distributed(2)
@pytest.mark.parametrize("shift", [0, 1])
def test_a_tied_head_that_is_stored_with_other_values_trains_as_from_pretrained_has_it(tmp_path, shift):
    folder = tmp_path / str(rank())
    torch.manual_seed(0)
    hf_models.gpt2().save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.weight"] = stored["transformer.wte.weight"].roll(shift, 0).clone()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    plain, model = hf.GPT2LMHeadModel.from_pretrained(folder).double(), on_meta(hf_models.gpt2).double()
    optimizers = [torch.optim.SGD(each.named_parameters(), 0.5) for each in (plain, model)]
    with Trainer(model, optimizers[1], layout="sharded", weights=tmp_path / "absent" if rank() else folder) as trainer:
        for step in range(3):
            loss = plain(**hf_models.text(step)).loss
            loss.backward()
            optimizers[0].step()
            optimizers[0].zero_grad()
            assert trainer.step(hf_models.text(step)).loss == pytest.approx(loss.item(), rel=1e-6)
        assert len(list(model.parameters())) == len(list(plain.parameters()))


@distributed(3)
def test_ranks_without_the_files_or_with_stale_ones_get_the_values_sent(tmp_path):
    model = BUILDERS["resnet"]()
    state = {name: value + (rank() == 2) for name, value in model.state_dict().items()}
    if rank():
        save_file(state, tmp_path / f"{rank()}.safetensors")

    def boxes(shape):
        return [((rank(), shape[0]), *whole_box(shape[1:]))]

    values = filled(on_meta(BUILDERS["resnet"]), tmp_path / f"{rank()}.safetensors", boxes=boxes)
    expected = dict(model.named_buffers()) | {name: p.detach()[rank() :] for name, p in model.named_parameters()}
    torch.testing.assert_close(values, expected, rtol=0, atol=0)


def test_bad_input_is_refused(tmp_path):
    def refused(words, model, weights=None, init=None):
        with pytest.raises(Error, match=words), warnings.catch_warnings(action="error"):
            filled(model, weights, init)

    def masked():
        layer = nn.Linear(4, 4)
        layer.register_buffer("mask", torch.ones(4, dtype=torch.bool), persistent=False)
        return layer

    save_file({"weight": torch.ones(4, 4)}, path := tmp_path / "part.safetensors")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.safetensors").write_bytes(path.read_bytes()[:-8])
    (tmp_path / "index.json").write_text('{"weight_map": {"weight": "gone.safetensors"}}')
    refused("Nothing fills scale", on_meta(Scaled))
    refused("Nothing fills scale", on_meta(Scaled), init=lambda module: next(module.parameters())[1:].zero_())
    refused("Nothing fills mask", on_meta(masked))
    refused("Initialising .* failed: ZeroDivisionError", on_meta(Scaled), init=lambda module: 1 / 0)
    refused("init must be a function", on_meta(Scaled), init="normal")
    refused(r"weight has the shape \(4, 4\) in .* and \(5, 4\)", nn.Linear(4, 5, device="meta"), path)
    refused("lacks bias", nn.Linear(4, 4, device="meta"), path)
    refused("lacks scale", on_meta(Scaled), path, init=lambda module: None)
    refused("The model has values", nn.Linear(4, 4), path)
    refused("weights must be a path", on_meta(Scaled), {"weight": 1})
    refused("No rank has the weights", on_meta(Scaled), tmp_path / "absent")
    refused("holds no safetensors", on_meta(Scaled), tmp_path / "empty")
    refused("no valid safetensors file", on_meta(Scaled), tmp_path / "cut.safetensors")
    refused("gone.safetensors is missing", on_meta(Scaled), tmp_path / "index.json")
