"""The job under layouts that split the model, where it may touch no weight itself."""

import json
import tomllib
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file

from oddfleet.recipes.job import run
from oddfleet.recipes.tasks.language import collate_for_transformers
from oddfleet.recipes.tasks.load import load_task
from tests.ranks import distributed, rank
from tests.recipes.job.running import job, losses
from tests.recipes.job.test_filters import assert_unit
from tests.recipes.tasks.running import load
from tests.recipes.tasks.test_pretrained import SMALL, gpt2, transformers  # noqa: F401
from tests.state.test_quantized import nf4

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


@pytest.fixture
def chats(tmp_path):
    """Their lengths vary tenfold."""
    turns = [[("user", "the text " * (1 + n % 3)), ("assistant", "a reply " * (1 + n * 7 % 10))] for n in range(20)]
    records = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "chats.jsonl"


@pytest.fixture
def llama(tmp_path, gpt2):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **sizes)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_packed_conversations_give_the_loss_and_the_gradients_of_padded_ones(chats, llama):
    task = load(llama, chats)
    rows = [task.train[index] for index in range(5)]
    packed = task.collate(rows)
    assert packed["input_ids"].shape == (1, sum(len(ids) for ids, _ in rows))
    plain = transformers.LlamaForCausalLM.from_pretrained(llama)
    expected = plain(**collate_for_transformers(rows, 0)).loss
    with mock.patch.object(task.model.lm_head, "forward", side_effect=AssertionError("All logits were made.")):
        got = task.loss(task.model, packed).mean
    gradients = [
        torch.autograd.grad(loss, [*model.parameters()]) for loss, model in ((got, task.model), (expected, plain))
    ]
    torch.testing.assert_close([got, gradients[0]], [expected, gradients[1]])


@pytest.mark.thorough
@distributed(2)
def test_a_base_in_4_bits_trains_alike_under_every_layout_and_peft_loads_the_adapter(tmp_path, chats, llama):
    flags = FLAGS | {"model": str(llama), "data": chats, "length": None, "lora": 2, "quantize": "nf4", "samples": 1}
    flags |= {"dtype": "float32", "lr": 0.3}
    expected = job(tmp_path / "one", layout="data", **flags | {"shares": "1,0"})
    for layout in ("data", "pipeline", "sharded", "auto"):
        summary = job(tmp_path / layout, layout=layout, **flags | ({} if layout == "auto" else {"shares": "2,1"}))
        assert_alike(summary, expected)
    assert job(tmp_path / "pipeline", resume=True, layout="data").eval == pytest.approx(expected.eval, rel=1e-4)
    base = transformers.AutoModelForCausalLM.from_pretrained(llama, quantization_config=nf4())
    assert summary.parameters - summary.trained_parameters == base.num_parameters()
    base.save_pretrained(tmp_path / f"packed {rank()}")
    adapted = peft.PeftModel.from_pretrained(base, summary.weights).train()
    held_out = load(llama, chats).held_out
    batch = collate_for_transformers([held_out[index] for index in range(len(held_out))], 0)
    assert adapted(**batch).loss.item() == pytest.approx(expected.eval["loss"], rel=1e-4)
    published = flags | {"model": str(tmp_path / f"packed {rank()}"), "tokens": str(llama), "quantize": None}
    assert_alike(job(tmp_path / "published", layout="pipeline", **published), expected)


@distributed(1)
def test_cpus_that_would_emulate_bfloat16_get_a_base_in_float32_unless_the_run_began_otherwise(tmp_path, chats, llama):
    def dtype_of(name):
        return tomllib.loads((tmp_path / name / "config.toml").read_text()).get("dtype")

    transformers.LlamaForCausalLM.from_pretrained(llama, dtype="bfloat16").save_pretrained(tmp_path / "base")
    flags = FLAGS | {"model": str(tmp_path / "base"), "tokens": str(llama), "data": chats, "length": None, "lora": 2}
    for name, is_native in (("native", True), ("emulated", False)):
        with mock.patch("oddfleet.recipes.job.run.has_native_bf16", return_value=is_native):
            job(tmp_path / name, **flags | {"steps": 1})
    with mock.patch("oddfleet.recipes.job.run.has_native_bf16", return_value=False):
        job(tmp_path / "native", resume=True, steps=2)
    assert (dtype_of("native"), dtype_of("emulated")) == (None, "float32")
