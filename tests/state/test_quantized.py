"""QLoRA, against plain peft and bitsandbytes in one process. Those have no kernels in float64."""

import functools
import tempfile
import warnings
from pathlib import Path

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers as hf

import oddfleet
from oddfleet.state import quantized
from tests import hf_models, toy
from tests.ranks import assert_refused, attempt, needs_gpus, on_ranks, rank, succeeded

TOLERANCE = 2e-5
_TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def nf4(nested=True):
    return hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested)


def save_bases(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = hf.Qwen2Config(**sizes, **_TOKENS, num_key_value_heads=1, tie_word_embeddings=True, initializer_range=0.1)
    hf.Qwen2ForCausalLM(config).save_pretrained(folder / "plain")
    loaded(folder / "plain", nf4()).save_pretrained(folder / "packed")
    steady = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = hf.GPT2Config(n_embd=64, n_layer=3, n_head=2, n_positions=32, **steady, **_TOKENS)
    hf.GPT2LMHeadModel(config).save_pretrained(folder / "gpt2")


def loaded(base, settings):
    model = hf.AutoModelForCausalLM.from_pretrained(base, **{"quantization_config": settings} if settings else {})
    for layer in quantized.layers(model).values():  # On some CPUs, eval mode would else repack the weights for good.
        layer.support_avx512bf16_for_cpu = False
    return model


def skeleton(base, settings):
    config = hf.AutoConfig.from_pretrained(base)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    quantized.convert_skeleton(model, settings or hf.BitsAndBytesConfig.from_dict(config.quantization_config))
    return model


def with_lora(model):
    model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM"))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            values = 0.03 * torch.randn(parameter.shape, generator=generator)
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, torch.nn.Parameter(values))
    return hf_models.checkpointed(model).train()


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(trained(model), lr=0.1, momentum=0.9),
    "8 bits": lambda model: bnb.optim.PagedAdamW8bit(trained(model), lr=1e-3, eps=1e-3),
}
CASES = {
    "loaded": ("plain", nf4, loaded, "sgd"),
    "filled": ("plain", nf4, skeleton, "sgd"),
    "filled, with plain scales": ("gpt2", lambda: nf4(nested=False), skeleton, "sgd"),
    "published in 4 bits": ("packed", lambda: None, skeleton, "sgd"),
    "an optimizer in 8 bits": ("plain", nf4, loaded, "8 bits"),
}
FLEETS = {
    "pipeline": (["cpu"] * 2, {"layout": "pipeline", "shares": (2, 1)}, {"layout": "data", "shares": (1, 2)}),
    "sharded": (["cpu"] * 3, {"layout": "sharded:keep=none", "shares": (2, 0, 1)}, {"layout": "pipeline"}),
    "data": (["cpu"] * 3, {"layout": "data", "shares": (1, 3, 2)}, {"layout": "sharded"}),
    "auto": (["cpu"] * 2, {}, {"layout": "pipeline:microbatches=2"}),
}
QUICK = [("pipeline", "filled")]


def generate(model, batch):
    return model.generate(**batch, max_new_tokens=3, do_sample=False, use_cache=True)


def prompt():
    return {"input_ids": hf_models.text(9)["input_ids"][:2], "attention_mask": torch.ones(2, 15, dtype=torch.long)}


def in_one_process(folder, case):
    base, settings, _, optimizer = CASES[case]
    model = with_lora(loaded(folder / base, settings()))
    losses = toy.plain(model, map(hf_models.text, range(4)), lambda m, b: m(**b).loss, OPTIMIZERS[optimizer])
    with torch.no_grad():
        return [losses, model.eval()(**hf_models.text(9)).loss.item(), generate(model, prompt())]


def on_the_fleet(folder, case, first, second):
    base, settings, build, optimizer = CASES[case]
    losses = []
    for options, steps in ((first, (0, 1)), (second, (2, 3))):
        model = with_lora(build(folder / base, settings()))
        weights = folder / base if build is skeleton else None
        with oddfleet.Trainer(model, OPTIMIZERS[optimizer](model), weights=weights, **options) as trainer:
            if losses:
                trainer.load(folder / case / "checkpoint")
            losses += [trainer.step(hf_models.text(step)).loss for step in steps]
            trainer.save(folder / case / "checkpoint")
            evaluated = trainer.evaluate([hf_models.text(9)]).loss
            tokens = trainer.predict(prompt(), generate)
            trainer.export(folder / case / "adapter")
    exported = peft.PeftModel.from_pretrained(loaded(folder / base, settings()), folder / case / "adapter")
    toy.assert_close(exported(**hf_models.text(9)).loss.item(), evaluated, TOLERANCE)
    assert (folder / case / "adapter/adapter_model.safetensors").stat().st_size < 1.1 * sum(
        p.nbytes for p in trained(model)
    )
    return [losses, evaluated, tokens]


def all_cases(folder, fleet, cases):
    warnings.simplefilter("ignore")
    results = {case: attempt(on_the_fleet, folder, case, *FLEETS[fleet][1:]) for case in cases}
    return {case: (result, None if rank() else in_one_process(folder, case)) for case, result in results.items()}


@functools.cache
def results(fleet, quick):
    devices = FLEETS[fleet][0]
    cases = [case for case in CASES if ((fleet, case) in QUICK) == quick]
    with tempfile.TemporaryDirectory() as folder:
        save_bases(Path(folder))
        return on_ranks(len(devices), all_cases, Path(folder), fleet, cases, devices=devices)


def _marks(fleet, case):
    group = pytest.mark.xdist_group(f"4 bits, {fleet}")
    return [needs_gpus(FLEETS[fleet][0]), group, *[pytest.mark.thorough] * ((fleet, case) not in QUICK)]


@pytest.mark.parametrize(
    ("fleet", "case"), [pytest.param(fleet, case, marks=_marks(fleet, case)) for fleet in FLEETS for case in CASES]
)
def test_qlora_equals_plain_peft_across_a_resume(fleet, case):
    by_rank = [each[case] for each in results(fleet, (fleet, case) in QUICK)]
    for got, _ in by_rank:
        toy.assert_close(succeeded(got), by_rank[0][1], 1e-3 if "8 bits" in case else TOLERANCE)


def _odd_ones(folder):
    def int8(layout):
        model = with_lora(loaded(folder / "plain", hf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.0)))
        batches = [hf_models.text(step) for step in range(2)]
        if layout is None:
            return toy.plain(model, batches, lambda m, b: m(**b).loss, OPTIMIZERS["sgd"])
        with oddfleet.Trainer(model, OPTIMIZERS["sgd"](model), layout=layout, shares=(1, 1)) as trainer:
            return [trainer.step(batch).loss for batch in batches]

    def another_format():
        model = hf_models.llama()
        model.config.quantization_config = {"quant_method": "awq"}
        toy.trainer(model)

    def too_large():
        model = with_lora(skeleton(folder / "plain", nf4()))
        oddfleet.Trainer(model, OPTIMIZERS["sgd"](model), weights="nobody/has-this", memory=10_000)

    def state_dict():
        model = loaded(folder / "plain", nf4())
        before = toy.snapshot(model)
        with oddfleet.Trainer(
            model, torch.optim.SGD(trained(model), lr=0), layout="pipeline", shares=(1, 1)
        ) as trainer:
            trainer.step(hf_models.text(0))
            state = trainer.state_dict()
            trainer.export(folder / "whole")
        toy.assert_close({key: state[key] for key in before} if state else before, before, 0)
        toy.assert_close(dict(model.state_dict()), before, 0)
        toy.assert_close(dict(loaded(folder / "whole", None).state_dict()), before, 0)

    warnings.simplefilter("ignore")
    tried = [functools.partial(int8, layout) for layout in (None, "data", "pipeline")]
    return [attempt(each) for each in [*tried, another_format, too_large, state_dict]]


@pytest.mark.thorough
def test_int8_other_formats_and_models_that_are_too_large(tmp_path):
    save_bases(tmp_path)
    plain, data, pipeline, other, large, state = zip(*on_ranks(2, _odd_ones, tmp_path), strict=True)
    toy.assert_close([*map(succeeded, data)], [*map(succeeded, plain)], TOLERANCE)
    assert_refused(pipeline, "int8", "nf4")
    assert_refused(other, "awq", "nf4, fp4 and int8")
    assert_refused(large, "does not fit", "10 kB + 10 kB", "add")
    assert [*map(succeeded, state)] == [None, None]
