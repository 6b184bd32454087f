import pytest
import torch
from safetensors.torch import load_file

from tests import toy
from tests.recipes.job.running import job, terminate
from tests.recipes.tasks.conftest import text_file  # noqa: F401
from tests.recipes.tasks.running import batch_of, load

# ruff: noqa: F811  Imported fixtures are named again as arguments.


def test_a_run_folder_exports_its_newest_checkpoint_with_its_words(oddfleet, text_file, tmp_path):
    job(tmp_path / "run", text_file, tokens="words", steps=2, save_every=1, ema="mean")
    for arguments in (["run", "last"], ["run/checkpoints/step-00000001", "first"], ["run", "ema", "--weights", "ema"]):
        assert oddfleet("export", *arguments).status == 0
    own, last, first, ema = (load_file(f"{name}/model.safetensors") for name in ("run/model", "last", "first", "ema"))
    torch.testing.assert_close(last, own, rtol=0, atol=0)
    torch.testing.assert_close(ema, {key: (first[key] + last[key]) / 2 for key in last})
    names = [sorted(path.name for path in (tmp_path / name).iterdir()) for name in ("run/model", "last", "first")]
    assert names[0] == names[1] == names[2] != ["model.safetensors"]


def test_another_runs_export_is_replaced_only_with_overwrite(oddfleet, tmp_path):
    for name in ("first", "second"):
        toy.trainer().save(tmp_path / name)
    assert oddfleet("export", "first", "out").status == 0
    status, _, err = oddfleet("export", "second", "out")
    assert (status, "--overwrite" in err, "the weights are in out." in err) == (2, True, True)
    assert oddfleet("export", "second", "out", "--overwrite").status == 0


@pytest.mark.parametrize("lora", [None, 2])
def test_a_hugging_face_model_resumes_and_gives_its_loss_without_oddfleet(oddfleet, text_file, tmp_path, lora):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 300, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    flags = {"model": str(tmp_path / "gpt2"), "tokens": "bytes", "lora": lora}
    job(tmp_path / "run", text_file, steps=4, lr=0.05, at={2: terminate}, **flags)
    summary = job(tmp_path / "run", resume=True)
    assert oddfleet("export", "run", "out").status == 0
    assert oddfleet("export", "run", "merged", "--merge").status == (0 if lora else 2)

    task = load(data=text_file, **flags)
    for folder in ("run/model", "out", *["merged"] * bool(lora)):
        is_adapter = lora and folder != "merged"
        model = transformers.AutoModelForCausalLM.from_pretrained("gpt2" if is_adapter else folder)
        model = peft.PeftModel.from_pretrained(model, folder) if is_adapter else model
        loss = model.eval()(**batch_of(task, task.held_out)).loss.item()
        assert loss == pytest.approx(summary.eval["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing", "out"], "no folder missing"),
        ([".", "out"], "no checkpoint"),
        ([".", "out", "--weights", "x"], "ema"),
    ],
)
def test_a_mistake_gets_one_message(oddfleet, tmp_path, arguments, message):
    status, _, err = oddfleet("export", *arguments)
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, [])
