"""A TRL script that names its model, which no rank then loads whole."""

import functools

import pytest
import torch

from tests.hf.test_scripts import assert_same, on_a_fleet
from tests.ranks import on_ranks, rank

pytestmark = pytest.mark.thorough


def _save_base(folder):
    import transformers

    from tests.hf.scripts import WORDS

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(WORDS), tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")


def _script(folder, name, options, *, quantises=True, touches=False, resume=None):
    import peft
    import safetensors.torch
    import trl

    from oddfleet.state import quantized
    from tests.hf import scripts
    from tests.state.test_quantized import nf4

    if options is not None:
        import oddfleet.hf  # noqa: F401
    use = (lambda kind: kind) if options is None else on_a_fleet(options)
    saving = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 1}
    with scripts.quietly():
        trainer = use(trl.SFTTrainer)(
            str(folder / "base"),
            scripts.arguments(trl.SFTConfig, folder / name, pad_to_multiple_of=None, **saving),
            quantization_config=nf4() if quantises else None,
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
            **scripts.splits(lambda n: {"prompt": scripts.words(n), "completion": scripts.words(n, "answer")}),
        )
        for layer in quantized.layers(trainer.model).values():
            layer.support_avx512bf16_for_cpu = False
        touched = trainer.model.get_input_embeddings().weight.sum().item() if touches else 0
        before = trainer.evaluate()["eval_loss"]
        trainer.train(resume_from_checkpoint=resume and rank() == 0 and str(folder / resume))
        after = trainer.evaluate()["eval_loss"]
        trainer.save_model(str(folder / name / "saved"))
        trainer.model.save_pretrained(folder / name / f"of rank {rank()}")
        held = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in trainer.model.parameters()}
        ids = torch.tensor([[3, 4, 5]])
        logits = trainer.model.eval()(input_ids=ids).logits.detach()
    files = ["saved"] * (rank() == 0) + [f"of rank {rank()}"]
    adapters = [safetensors.torch.load_file(folder / name / each / "adapter_model.safetensors") for each in files]
    assert_same(adapters[0], adapters[-1])
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return [touched, before, losses, after, adapters[0], logits], sum(held.values())


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"memory": "3MB"}, {}),
        ({"layout": "pipeline", "shares": (1, 1)}, {"touches": True}),
        ({"layout": "sharded", "shares": (1, 2), "memory": "1GB"}, {"quantises": False}),
    ],
)
def test_it_ends_as_in_one_process_and_resumes(tmp_path, options, changes):
    _save_base(tmp_path)
    script = functools.partial(_script, **changes)
    ((expected, whole_bytes),) = on_ranks(1, script, tmp_path, "plain", None)
    for got, held_bytes in on_ranks(2, script, tmp_path, "fleet", options):
        assert_same(got, expected)
        assert changes.get("touches") or "layout" not in options or held_bytes < whole_bytes / 4
    resumed = functools.partial(script, resume="fleet/checkpoint-2")
    for got, _ in on_ranks(2, resumed, tmp_path, "resumed", {"layout": "pipeline", "memory": "1GB"}):
        assert_same(got, expected)
