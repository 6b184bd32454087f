import pickle

import pytest
import torch

from oddfleet.config.errors import Error
from tests.recipes.tasks.running import batch_of, load, losses_while_training, mean_loss, sample

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
datasets = pytest.importorskip("datasets")
pytest.importorskip("peft")

WORDS = ["<unk>", "<s>", "</s>", "<mask>", "user", "assistant", "think", ":", "1"]
WORDS += ["line", "of", "the", "text", "question", "a", "reply"]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def save_tokenizer(folder, template=None):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"unk": "<unk>", "cls": "<s>", "eos": "</s>", "sep": "</s>", "mask": "<mask>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, **{f"{name}_token": token for name, token in special.items()}
    ).save_pretrained(folder)


@pytest.fixture
def gpt2(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_positions=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    save_tokenizer(tmp_path / "gpt2")
    return tmp_path / "gpt2"


def predicted(task, rows):
    labels = batch_of(task, rows)["labels"][:, 1:]
    return " ".join(WORDS[label] for label in labels[labels != -100])


def test_a_causal_model_trains_samples_and_keeps_its_tokenizer(gpt2, text_file, tmp_path):
    task = load(gpt2, text_file)
    losses = losses_while_training(task, steps=3)
    assert task.model.training
    assert losses[-1] < losses[0]
    assert len(sample(task).split()) > 60
    task.save_assets(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("the text") == [11, 12]


def test_lora_trains_only_adapters_also_with_gradient_checkpointing(gpt2, text_file):
    task = load(gpt2, text_file, lora=2, gradient_checkpointing=True)
    passes = []
    task.model.transformer.h[0].ln_1.register_forward_hook(lambda *_: passes.append(1))
    losses = losses_while_training(task, steps=3)
    trained = [name for name, parameter in task.model.named_parameters() if parameter.grad is not None]
    assert len(passes) == 6
    assert len(trained) == 8
    assert all("lora_" in name for name in trained)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("length", [3, 32])
@pytest.mark.parametrize("template", [None, TEMPLATE, TEMPLATE.replace("assistant:", "assistant: think")])
def test_only_replies_and_their_ends_are_labelled(gpt2, chat_file, template, length):
    save_tokenizer(gpt2, template)
    task = load(gpt2, chat_file, length=length, overflow="split")
    assert predicted(task, task.held_out) == "a reply </s> of line 1 </s>"
    assert (WORDS.index("<s>") in batch_of(task, task.train)["input_ids"]) == bool(template)


def test_a_changed_template_is_not_answered_from_the_cache(gpt2, chat_file):
    load(gpt2, chat_file)
    save_tokenizer(gpt2, "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(Error, match=r"chat\.jsonl, line 1: .*Roles must alternate"):
        load(gpt2, chat_file)


def test_a_preset_can_use_a_models_tokenizer(gpt2, text_file):
    assert load("gpt", text_file, tokens=str(gpt2)).model.head.out_features == len(WORDS)


def test_a_mixture_of_experts_reports_their_loads_beside_its_own_loss(tmp_path, text_file):
    config = transformers.MixtralConfig(vocab_size=len(WORDS), num_key_value_heads=2, num_local_experts=3, **SMALL)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "mixtral")
    save_tokenizer(tmp_path / "mixtral")
    task = load(tmp_path / "mixtral", text_file, length=8)
    batch = batch_of(task, task.held_out)
    loss = task.loss(task.model, batch)
    assert loss.mean == task.model(**batch).loss
    assert (len(loss.metrics), sum(loss.metrics.values())) == (3, pytest.approx(1))


def test_a_masked_model_gets_new_masks_in_training_and_fixed_ones_held_out(tmp_path, text_file):
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=22, **SMALL)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    save_tokenizer(tmp_path / "bert")
    task = load(tmp_path / "bert", text_file)
    batch = batch_of(task, task.train, range(20))
    chosen = batch["labels"] != -100
    assert chosen.sum(1).tolist() == [3] * 20
    assert 0.6 < (batch["input_ids"][chosen] == WORDS.index("<mask>")).float().mean() < 0.95
    assert not torch.equal(batch["labels"], batch_of(task, task.train, range(20))["labels"])
    assert torch.equal(task.held_out[0][0], task.held_out[0][0])
    assert mean_loss(task, batch).isfinite()


@pytest.mark.parametrize("lora", [None, 2])
def test_an_image_classifier_gets_a_head_for_the_new_classes(tmp_path, image_folder, lora):
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=5, **SMALL)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    (tmp_path / "vit" / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')
    task = load(tmp_path / "vit", image_folder, lora=lora)
    images, _ = batch = batch_of(task, task.held_out)
    mean_loss(task, batch).backward()
    assert task.model.config.id2label == {0: "dark", 1: "light"}
    assert (images.shape, task.model(images).logits.shape) == ((4, 3, 8, 8), (4, 2))
    assert 0 <= images.min() < images.max() <= 1
    assert any("classifier" in name and value.grad is not None for name, value in task.model.named_parameters())


def test_models_that_do_not_fit_a_task_are_refused(gpt2, text_file, tmp_path):
    transformers.T5Config(architectures=["T5ForConditionalGeneration"]).save_pretrained(tmp_path / "t5")
    transformers.BertConfig(architectures=["BertForSequenceClassification"]).save_pretrained(tmp_path / "bert")
    for name in ("t5", "bert"):
        with pytest.raises(Error, match=r"from Python: oddfleet\.Trainer"):
            load(tmp_path / name, text_file)
    with pytest.raises(Error, match="rows of 2 to 32 tokens"):
        load(gpt2, text_file, length=33)
    with pytest.raises(Error, match="embeds only 16"):
        load(gpt2, text_file, tokens="bytes")
    (gpt2 / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(Error, match="Cannot load the weights"):
        load(gpt2, text_file)
    for file in gpt2.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(Error, match="Give --tokens"):
        load(gpt2, text_file)


def test_a_text_data_set_is_read_with_its_validation_split(gpt2, tmp_path):
    texts = {"train": ["a line", "", "the text"] * 9, "test": ["a question"], "validation": ["a reply", "of 1"]}
    splits = {split: datasets.Dataset.from_dict({"Text": rows}) for split, rows in texts.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    task = load(gpt2, f"hf:{tmp_path / 'set'}", length=4)
    assert predicted(task, task.held_out) == "reply </s> of 1 </s>"
    assert predicted(task, task.train) == " ".join(["a line </s> the text </s>"] * 9).removeprefix("a ")


def test_a_data_set_is_chosen_by_its_config(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "arrow")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "set").mkdir()
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in "ab")
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    for name in "ab":
        (tmp_path / "set" / f"{name}.jsonl").write_text(f'{{"text": "{name * 100}"}}\n')
    assert load("gpt", f"hf:{tmp_path / 'set'}:b", length=2).train[0][0].tolist() == list(b"bbb")
    with pytest.raises(Error, match=r"Cannot load hf:.*'c' not found"):
        load("gpt", f"hf:{tmp_path / 'set'}:c")


def test_an_image_data_set_gives_what_its_files_give(image_folder, tmp_path):
    files = sorted(image_folder.rglob("*.png"))
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=["dark", "light"])})
    splits = {
        split: datasets.Dataset.from_dict({"img": list(map(str, files)), "kind": labels}, features)
        for split, labels in {"train": [0] * 20 + [1] * 20, "test": [-1] * 40}.items()
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    task, from_files = load("mlp", f"hf:{tmp_path / 'set'}"), load("mlp", image_folder)
    in_worker = pickle.loads(pickle.dumps(task.held_out))
    torch.testing.assert_close(batch_of(task, in_worker), batch_of(from_files, from_files.held_out))
