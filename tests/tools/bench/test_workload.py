import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import oddfleet
from oddfleet.tools.bench.options import Setup
from oddfleet.tools.bench.workload import count_flops, loss, make_workload, step_flops
from tests.tools.bench import hub


def workload_of(name, parent, **changes):
    model = hub.folder(parent, name.removeprefix("hf-")) if name.startswith("hf-") else name
    return make_workload(Setup(**{"model": model, "rows": 3, "length": 4} | changes))


@pytest.mark.parametrize("name", ["gpt", "lstm", "resnet20", "hf-llama", "hf-bert", "hf-t5", "hf-vit"])
def test_every_contender_gets_the_same_model_and_batch(name, tmp_path):
    workload = workload_of(name, tmp_path)
    first, again, later = (loss(workload.model(), workload.batch(step)) for step in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, later)


def test_whispers_encoder_is_built_and_run(tmp_path):
    workload = workload_of("hf-whisper", tmp_path, vocabulary=32)
    model = workload.model()
    loss(model, workload.batch(0)).backward()
    assert model.model.model.encoder.layers[0].fc1.weight.grad.any()


@pytest.mark.parametrize("name", ["gpt", "hf-llama"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_parameters_stay_finite(name, dtype, tmp_path):
    workload = workload_of(name, tmp_path, dtype=dtype, vocabulary=20)
    model = workload.model()
    optimizer = workload.optimizer(model.parameters())
    loss(model, workload.batch(0)).backward()
    optimizer.step()
    assert all(each.dtype == getattr(torch, dtype) and each.isfinite().all() for each in model.parameters())
    assert (model(workload.batch(0)[0]).shape[-1], torch.get_default_dtype()) == (20, torch.float32)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gpt", {"classes": 3}, "is a language model"),
        ("vit", {"vocabulary": 3}, "is an image model"),
        ("gpt", {"experts": 3}, "mixtures of experts"),
        ("gpt", {"precision": "bf16", "dtype": "float16"}, "omit --dtype"),
        ("hf-llama", {"length": 17}, "--length 16 or less"),
        ("hf-speech", {}, "cannot make up batches"),
    ],
)
def test_sizes_that_dont_apply_are_refused(name, changes, words, tmp_path):
    with pytest.raises(oddfleet.Error, match=words):
        workload_of(name, tmp_path, **changes)


def test_gpts_flops_are_the_papers_and_the_counters():
    rows, length, vocabulary, layers, width = 5, 16, 100, 2, 128
    workload = make_workload(Setup(model="gpt", rows=rows, length=length, vocabulary=vocabulary))
    flops, unit = step_flops(workload), rows * length * layers * width**2
    assert flops.step == pytest.approx(72 * unit * (1 + length / 6 / width + vocabulary / 12 / layers / width))
    assert sum(flops) == pytest.approx(96 * unit * (1 + length / 6 / width + vocabulary / 16 / layers / width))
    assert count_flops(workload) == pytest.approx(flops)


@pytest.mark.parametrize("name", ["mlp", "moe", "hf-llama", "hf-mixtral"])
def test_flops_counted_without_weights_are_those_of_a_real_step(name, tmp_path):
    workload = workload_of(name, tmp_path)
    model = workload.model()
    if name == "hf-mixtral":
        model.model.set_experts_implementation("eager")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss(model, workload.batch(0)).backward()
    assert step_flops(workload).step == pytest.approx(counter.get_total_flops(), rel=0.01)
