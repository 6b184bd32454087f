"""Plain transformers gets a run's held-out loss from its export, or the model is refused before training."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from oddfleet.config.errors import Error
from tests.recipes.job.running import job
from tests.recipes.tasks.running import batch_of, load
from tests.recipes.tasks.test_chats import TEMPLATES, byte_tokenizer, turns

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TOKENS = {"vocab_size": 272, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 1}
DECODER = LAYERS | {"num_key_value_heads": 1, "head_dim": 8}
BART = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 16}
CAUSAL = {
    "llama": DECODER,
    "qwen2": DECODER | {"tie_word_embeddings": True},
    "qwen3": DECODER,
    "mistral": DECODER,
    "gemma2": DECODER,
    "gemma3_text": DECODER,
    "phi3": DECODER,
    "mixtral": DECODER | {"num_local_experts": 3},
    "qwen3_moe": DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "gpt_neox": LAYERS,
    "opt": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 16},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "falcon": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
}
MASKED = {
    "bert": LAYERS,
    "roberta": LAYERS,
    "albert": LAYERS | {"embedding_size": 8},
    "electra": LAYERS | {"embedding_size": 8},
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16},
    "modernbert": LAYERS | {"cls_token_id": 256, "sep_token_id": 257},
}
SQUARE = {"height": 32, "width": 32}
IMAGE = {  # The config, the processor's name and its settings, and the layers for LoRA.
    "vit": (PATCHES, "ViT", {"size": SQUARE}, None),
    "deit": (
        PATCHES | {"architectures": ["DeiTForImageClassification"]},
        "DeiT",
        {"size": {"height": 36, "width": 36}, "crop_size": SQUARE},
        None,
    ),
    "beit": (PATCHES, None, {}, None),
    "convnext": (
        {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
        "ConvNext",
        {"size": {"shortest_edge": 32}},
        None,
    ),
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
        "ConvNext",
        {"size": {"shortest_edge": 32}},
        "convolution",
    ),
    "mobilevit": (
        {"image_size": 64, "hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2},
        "MobileViT",
        {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}},
        None,
    ),
    "efficientnet": (
        {"image_size": 32, "width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        "EfficientNet",
        {"size": SQUARE},
        "project_conv",
    ),
}
USUAL = ("qwen2", "roberta", "vit")


def cases(table):
    return [name if name in USUAL else pytest.param(name, marks=pytest.mark.thorough) for name in table]


def save_model(folder, auto, name, settings):
    torch.manual_seed(0)
    auto.from_config(hf.AutoConfig.for_model(name, **copy.deepcopy(settings))).save_pretrained(folder)
    return str(folder)


def exports(summary, auto, peft_auto, lora):
    return [each.from_pretrained(summary.weights).eval() for each in ([auto, peft_auto] if lora else [auto])]


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("name", cases(CAUSAL))
def test_a_causal_model(tmp_path, name, lora):
    base = save_model(tmp_path / "base", hf.AutoModelForCausalLM, name, CAUSAL[name] | TOKENS)
    byte_tokenizer(TEMPLATES["smollm2_training"]).save_pretrained(base)
    chats = [turns("One?", "Yes."), turns("Two, then?", "No", "Why?", "So.")]
    (data := tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    summary = job(
        tmp_path / "run", model=base, data=data, eval_data=str(data), length=None, lora=lora, steps=3, lr=0.03
    )

    tokenizer = hf.AutoTokenizer.from_pretrained(summary.weights, pad_token="</s>")
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_assistant_tokens_mask=True)
    labels = batch["input_ids"].where(batch["assistant_masks"].bool(), -100)
    for model in exports(summary, hf.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM, lora):
        loss = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss
        assert loss.item() == pytest.approx(summary.eval["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("lora", "saved_as"), [(None, "AutoModelForMaskedLM"), (2, "AutoModelForMaskedLM"), (2, "AutoModel")]
)
@pytest.mark.parametrize("name", cases(MASKED))
def test_a_masked_model(tmp_path, text_file, name, lora, saved_as):
    base = save_model(tmp_path / "base", getattr(hf, saved_as), name, MASKED[name] | TOKENS)
    byte_tokenizer().save_pretrained(base)
    summary = job(tmp_path / "run", text_file, model=base, lora=lora, steps=3, lr=0.03)

    task = load(base, text_file, length=8, tokens=str(summary.weights))
    for model in exports(summary, hf.AutoModelForMaskedLM, peft.AutoPeftModel, lora):
        assert model(**batch_of(task, task.held_out)).loss.item() == pytest.approx(summary.eval["loss"], rel=1e-4)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("name", cases(IMAGE))
def test_an_image_model(tmp_path, image_folder, name, lora):
    settings, processor, sizes, targets = IMAGE[name]
    base = save_model(tmp_path / "base", hf.AutoModelForImageClassification, name, settings | {"num_labels": 5})
    if processor:
        getattr(hf, f"{processor}ImageProcessorPil")(**sizes).save_pretrained(base)
    flags = {"lora": lora, "lora_targets": targets if lora else None, "steps": 3, "lr": 0.01, "batch_size": 8}
    summary = job(tmp_path / "run", image_folder, model=base, eval_data=str(image_folder), **flags)

    files = sorted(image_folder.rglob("*.png"))
    pixels = hf.AutoImageProcessor.from_pretrained(summary.weights)(list(map(Image.open, files)), return_tensors="pt")
    for model in exports(summary, hf.AutoModelForImageClassification, peft.AutoPeftModel, lora):
        labels = torch.tensor([model.config.label2id[file.parent.name] for file in files])
        loss = F.cross_entropy(model(**pixels).logits, labels)
        assert loss.item() == pytest.approx(summary.eval["loss"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("layout", ["auto", "sharded"])
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bart", BART, "not that of predicting the next token"),
        ("marian", BART | {"decoder_vocab_size": 272}, "not that of predicting the next token"),
        ("whisper", BART, "not that of predicting the next token"),
        ("bert", LAYERS, "can see the token"),
    ],
)
def test_a_model_that_would_learn_to_copy_is_refused(tmp_path, text_file, name, settings, message, layout):
    base = save_model(tmp_path / "base", hf.AutoModelForCausalLM, name, settings | TOKENS)
    with pytest.raises(Error, match=message):
        job(tmp_path / "run", text_file, model=base, tokens="bytes", layout=layout, steps=1)
    assert not (tmp_path / "run" / "config.toml").exists()


def test_a_model_that_looks_ahead_is_refused_in_16_bits_too(tmp_path, text_file):
    hf.BertLMHeadModel(hf.BertConfig(**LAYERS, **TOKENS)).bfloat16().save_pretrained(tmp_path)
    with pytest.raises(Error, match="can see the token"):
        load(tmp_path, text_file, tokens="bytes", lora=2)


@pytest.mark.thorough
@pytest.mark.parametrize(("lora", "layout"), [(None, "auto"), (2, "auto"), (None, "sharded")])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_model_that_also_sees_images_trains_as_auto_loads_it(tmp_path, text_file, name, lora, layout):
    text = DECODER | TOKENS | {"layer_types": ["full_attention"]}
    vision = PATCHES if name == "gemma3" else {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 16}
    settings = {"text_config": text, "vision_config": vision} | ({"mm_tokens_per_image": 4} if name == "gemma3" else {})
    base = save_model(tmp_path / "base", hf.AutoModelForImageTextToText, name, settings)
    summary = job(tmp_path / "run", text_file, model=base, tokens="bytes", lora=lora, layout=layout, steps=2, lr=0.03)

    task = load(base, text_file, length=8, tokens="bytes")
    for model in exports(summary, hf.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM, lora):
        assert model(**batch_of(task, task.held_out)).loss.item() == pytest.approx(summary.eval["loss"], rel=1e-4)


def test_an_image_model_saved_in_16_bits_takes_lora(tmp_path, image_folder):
    config = hf.ResNetConfig(**IMAGE["resnet"][0])
    hf.ResNetForImageClassification(config).bfloat16().save_pretrained(tmp_path)
    task = load(tmp_path, image_folder, lora=2, lora_targets="convolution")
    assert task.loss(task.model, batch_of(task, task.held_out)).mean.isfinite()


def test_lora_takes_its_alpha_dropout_and_targets(tmp_path, text_file):
    base = save_model(tmp_path, hf.AutoModelForCausalLM, "llama", DECODER | TOKENS)
    options = {"tokens": "bytes", "lora": 2, "lora_alpha": 8, "lora_dropout": 0.25}
    model = load(base, text_file, lora_targets="q_proj, v_proj", **options).model
    layers = {name: each for name, each in model.named_modules() if hasattr(each, "lora_A")}
    assert [name.rpartition(".")[2] for name in layers] == ["q_proj", "v_proj"]
    assert {(each.scaling["default"], each.lora_dropout["default"].p) for each in layers.values()} == {(4, 0.25)}
    with pytest.raises(Error, match=r"no layer `v_prj`.*v_proj"):
        load(base, text_file, lora_targets="q_proj,v_prj", **options)
    with pytest.raises(Error, match="--lora-alpha does not apply"):
        load(base, text_file, tokens="bytes", lora_alpha=8)


def test_weights_that_lack_a_layer_are_not_made_up(tmp_path, text_file):
    base = save_model(tmp_path, hf.AutoModelForCausalLM, "llama", DECODER | TOKENS)
    hf.LlamaConfig(**DECODER | TOKENS | {"num_hidden_layers": 2}).save_pretrained(base)
    with pytest.raises(Error, match=r"lacks model\.layers\.1"):
        load(base, text_file, tokens="bytes")


def test_a_hub_model_without_safetensors_starts_no_conversion(tmp_path, text_file, monkeypatch):
    hf.LlamaConfig(**DECODER | TOKENS).save_pretrained(tmp_path)
    config, conversions = hf.AutoConfig.from_pretrained(tmp_path), []
    monkeypatch.setattr("oddfleet.recipes.tasks.pretrained.load_config", lambda name: config)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.modeling_utils.is_offline_mode", lambda: False)
    monkeypatch.setattr("transformers.modeling_utils.cached_file", lambda *_, **__: None)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *_, **__: conversions.append(1))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    with pytest.raises(Error, match=r"must be safetensors.*does not appear to have"):
        load("someone/tiny", text_file, tokens="bytes")
    assert not conversions
