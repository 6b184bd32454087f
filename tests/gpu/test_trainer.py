"""What a trainer must get right once its model is on a GPU."""

import copy
import itertools
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oddfleet
from oddfleet import accelerator
from oddfleet.engine import drift
from oddfleet.layouts import activations
from oddfleet.layouts.base import NAMES
from oddfleet.state import update
from oddfleet.state.update import norms_of
from tests import hf_models, inside, mixtures, toy
from tests.ranks import assert_refused, distributed, needs_the_stand_in, outcomes, rank
from tests.sync import runs

BATCHES = [toy.batch(step) for step in range(3)]
SPMD = "spmd:mbit=1e6,latency_ms=0,gflops=0.001"


def losses(trainer, batches=BATCHES):
    with trainer:
        return [trainer.step(batch).loss for batch in batches]


@pytest.mark.parametrize(
    ("gpu", "targets", "hip", "words"),
    [
        ((8, 9), "sm_80 sm_86 sm_90a", None, None),
        ((12, 0), "sm_80 compute_90", None, None),
        ((6, 1), "sm_75 sm_80 compute_120", None, r"the Card \(sm_61\), only for sm_75.*CUDA 12.6"),
        ((12, 0), "sm_50 sm_90", None, "sm_120.*the newest CUDA"),
        ((11, 0), "gfx942 gfx1100", "7.0", None),
        ((11, 0), "gfx1100:xnack-", "7.0", None),
        ((11, 0), "gfx11-generic", "7.0", None),
        ((11, 0), "gfx942", "7.0", "gfx1100.*HSA_OVERRIDE_GFX_VERSION"),
    ],
)
def test_a_gpu_is_usable_if_torch_has_kernels_for_it(monkeypatch, gpu, targets, hip, words):
    properties = SimpleNamespace(name="Card", major=gpu[0], minor=gpu[1], gcnArchName="gfx1100:xnack-")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert accelerator.usable_gpus() == ([] if words else ["cuda:0"])
    if words:
        with pytest.raises(oddfleet.Error, match=words):
            accelerator.use("cuda:0")


@needs_the_stand_in
def test_every_rank_hears_of_a_gpu_that_torch_cannot_use():
    variables = {"HOSTCUDA_CC": "8.9,6.1", "HOSTCUDA_ARCHS": "sm_75,sm_86"}
    assert_refused(
        outcomes(2, toy.trainer, devices=["cuda:0", "cuda:1"], variables=variables), "Rank 1", "no kernels", "CUDA 12.6"
    )


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "MIOpen error: miopenStatusAllocFailed",
        "MPS backend out of memory (MPS allocated: 17 GB)",
        "Invalid buffer size: 40.00 GiB",
    ],
)
def test_a_librarys_failure_to_allocate_is_running_out_of_memory(text):
    assert accelerator.is_out_of_memory(RuntimeError(text))
    assert not accelerator.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED"))


@needs_the_stand_in
@distributed("cuda:0,cuda:1", HOSTCUDA_MEMORY="8e9,1e6")
def test_a_gpu_whose_allocator_runs_out_takes_smaller_passes_and_stays_exact():
    def loss(model, batch):
        torch.empty(len(batch[0]), 100_000, device=batch[0].device)  # Not saved, so no estimate sees it.
        return toy.loss(model, batch)

    for layout in ("data", "sharded"):
        toy.assert_close(losses(toy.trainer(loss=loss, layout=layout, shares=(1, 2))), toy.plain(toy.model(), BATCHES))


@distributed("cuda:0,cpu")
def test_a_loss_closes_over_a_teacher_on_the_trainers_device():
    teacher = toy.model(seed=1).requires_grad_(False)

    def loss(model, batch):
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    expected = toy.plain(toy.model(), BATCHES, loss)
    trainer = toy.trainer(loss=loss, shares=(2, 1))
    teacher.to(trainer.device)
    assert trainer.device.type == ["cuda", "cpu"][rank()]
    toy.assert_close(losses(trainer), expected)


@distributed("cuda:0,cuda:1")
def test_fused_in_one_group_shared_buffers_and_an_early_load_of_averages(tmp_path):
    def build():
        net = toy.model(nn.BatchNorm1d(8))
        net[0].register_buffer("shared", torch.ones(2))
        net[-1].register_buffer("shared", net[0].shared)
        return net

    def optimizer(net):
        return torch.optim.Adam(
            [{"params": net[0].parameters(), "fused": True}, {"params": net[1:].parameters()}], eps=1e-4
        )

    for layout in ("data", "pipeline", "sharded"):
        expected, net = toy.plain(build(), BATCHES, optimizer=optimizer), build()
        with toy.trainer(net, optimizer=optimizer, ema=0.5, shares=(1, 1)) as trainer:
            trainer.step(BATCHES[0])
            assert net[0].shared is net[-1].shared
            trainer.save(tmp_path / layout)
        named = "pipeline:microbatches=1" if layout == "pipeline" else layout
        trainer = toy.trainer(net := build(), optimizer=optimizer, ema=0.5, layout=named, shares=(1, 1))
        trainer.load(tmp_path / layout)
        toy.assert_close(losses(trainer, BATCHES[1:]), expected[1:])
        assert net[0].shared is net[-1].shared


@distributed("cuda:0,cuda:1")
def test_all_rows_in_a_block_that_a_loss_recomputes_for_its_own_gradient():
    def loss(model, batch):
        def block(x):
            return oddfleet.all_rows(model(x)).square().mean().square()

        x = batch[0].requires_grad_()
        value = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        (slope,) = torch.autograd.grad(value, x, retain_graph=True)
        assert inside.is_a_trial() or slope.abs().sum() > 0
        return value

    toy.assert_close(
        losses(toy.trainer(loss=loss, shares=(2, 1))), toy.plain(toy.model(), copy.deepcopy(BATCHES), loss)
    )


@distributed("cuda:0,cuda:1")
def test_only_activations_are_offloaded():
    moved, to_host = [], activations._to_host

    def watched(tensor):
        packed = to_host(tensor)
        moved.extend([tensor] if packed[0].device != tensor.device else [])
        return packed

    activations._to_host = watched
    for layout in ("data:", "pipeline:", f"{SPMD},"):
        moved.clear()
        with toy.trainer(runs.model(), layout=f"{layout}activations=offload", shares=(1, 1)) as trainer:
            toy.assert_close([trainer.step(batch).loss for batch in BATCHES], toy.plain(runs.model(), BATCHES))
            weights = {
                shard.tensor.untyped_storage().data_ptr() for shard in inside.state(trainer).sharded_state.shards
            }
        assert moved
        assert not any(tensor.untyped_storage().data_ptr() in weights for tensor in moved), layout


def bf16_mixtral():
    torch.manual_seed(0)
    net = mixtures.mixtral().bfloat16()
    net.set_experts_implementation("grouped_mm")
    return net


@needs_the_stand_in
@distributed("cuda:0,cuda:1,cuda:2", HOSTCUDA_CC="8.9,7.5")
def test_gpus_of_two_generations_capture_one_graph_and_the_old_ones_bf16_is_named():
    expected = bf16_mixtral()(**hf_models.text(0)).loss.item()
    for layout in ("pipeline:microbatches=1", SPMD):
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer = toy.trainer(bf16_mixtral(), None, layout=layout, shares=(1, 1, 1))
        assert any("emulated on rank 1" in str(each.message) for each in caught) == (rank() == 0)
        toy.assert_close(losses(trainer, [hf_models.text(0)]), [expected], 0.002)
    assert torch.cuda.get_device_capability(0) == (8, 9)
    assert hasattr(F, "grouped_mm")


@distributed("cuda:0,cuda:1,cpu")
def test_a_model_that_picks_a_dtype_by_device_is_exact_or_refused():
    """Its histogram takes integers on a GPU and floats on a CPU, and its grouped products need aligned tensors."""
    batch, options = hf_models.text(0), {"loss": None, "shares": (1, 1, 1)}
    trainer = toy.trainer(bf16_mixtral(), layout="pipeline:microbatches=1", **options)
    toy.assert_close(losses(trainer, [batch]), [bf16_mixtral()(**batch).loss.item()], 0.002)
    with pytest.raises(oddfleet.Error, match="another graph"):
        losses(toy.trainer(bf16_mixtral(), layout=SPMD, **options), [batch])


@distributed("cuda:0,cpu")
def test_autocast_on_a_gpu_beside_a_cpu_stays_near_float32():
    def build():
        torch.manual_seed(0)
        return hf_models.llama()

    batches = [hf_models.text(step) for step in range(2)]
    expected = toy.plain(build(), batches, lambda model, batch: model(**batch).loss)
    for layout in ("data", "sharded", "pipeline", SPMD):
        toy.assert_close(
            losses(toy.trainer(build(), None, layout=layout, precision="bf16", shares=(1, 1)), batches), expected, 0.01
        )


@distributed("cuda:0")
def test_evaluating_fetches_no_kernels_from_the_hub(tmp_path):
    hf_models.gpt2().save_pretrained(tmp_path)
    net = type(hf_models.gpt2()).from_pretrained(tmp_path).train()
    wanted = net.use_kernels
    with mock.patch.object(net, "set_use_kernels") as kernelize, toy.trainer(net, None) as trainer:
        trainer.step(hf_models.text(0))
        trainer.evaluate([hf_models.text(1)])
    assert (kernelize.called, net.use_kernels, net.training) == (False, wanted, True)


class Foreign(torch.autograd.Function):
    """As a Triton kernel's launcher, it takes its tensor's address."""

    @staticmethod
    def forward(ctx, x):
        assert x.data_ptr(), "a kernel was given the address 0"
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@distributed("cuda:0,cuda:1")
def test_a_kernel_from_outside_torch_never_gets_a_traced_tensor():
    def loss(model, batch):
        return F.mse_loss(Foreign.apply(model(batch[0])), batch[1])

    def from_cpp(model, batch):
        torch._C.TensorBase.data_ptr(model(batch[0]))

    for each in (loss, from_cpp):
        for layout in ("pipeline:stages=captured", SPMD):
            with pytest.raises(oddfleet.Error, match=r"kernel from outside torch(.|\n)*data and sharded"):
                losses(toy.trainer(loss=each, layout=layout, shares=(1, 1)))
    for layout in ("auto", "pipeline"):
        toy.assert_close(losses(toy.trainer(loss=loss, layout=layout)), toy.plain(toy.model(), BATCHES))


@distributed(1)
def test_transformers_layers_take_a_capture_for_an_export_and_its_models_do_not():
    net, seen = hf_models.llama(), {}
    for name, module in {"layer": net.model.layers[0].mlp, "model": net.model}.items():
        module.register_forward_pre_hook(
            lambda *_, name=name: (
                (torch.compiler.is_compiling() and seen.update({name: torch.compiler.is_exporting()})) or None
            )
        )
    losses(toy.trainer(net, None, layout="pipeline"), [hf_models.text(0)])
    assert seen == {"layer": True, "model": False}
    assert not torch.compiler.is_exporting()


def test_the_cpus_norm_of_a_large_gradient_is_accurate():
    gradient = torch.randn(20_000_003, generator=torch.Generator().manual_seed(0))
    for each in (gradient, gradient[:400_000].bfloat16()):
        assert norms_of([each]) == pytest.approx([each.double().norm().item()], rel=2e-6)


class Rounding(torch.optim.SGD):
    """As a device whose kernel rounds in a way of its own."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 1e-12 * rank()


@distributed("cuda:0,cpu")
def test_replicas_on_unlike_devices_clip_alike_and_are_pulled_together():
    update.norms_of = lambda tensors: [norm * (1 + rank()) for norm in norms_of(tensors)]
    drift.AUDIT_STEPS = 3
    for layout in ("data", "sharded:replicas=2", "pipeline:replicas=2"):
        options = {"layout": layout, "shares": (1, 1), "clip_norm": 0.01}
        with toy.trainer(optimizer=lambda net: Rounding(net.parameters(), 0.1), **options) as trainer:
            for step, batch in enumerate(BATCHES, start=1):
                trainer.step(batch)
                own = torch.cat(
                    [shard.tensor.detach().flatten().cpu() for shard in inside.state(trainer).sharded_state.shards]
                )
                first, second = runs.of_all_ranks(trainer, own)
                toy.assert_close(first, second, 1e-10)
                assert torch.equal(first, second) == (step == 3)


def float32_job(layout):
    torch.manual_seed(0)
    experts = [oddfleet.nn.MoE([nn.Linear(8, 8) for _ in range(2)], 8)] if layout == "experts" else []
    net = runs.model(nn.BatchNorm1d(8), *experts).float()
    return net, [tuple(part.float() for part in batch) for batch in BATCHES]


def assert_every_layout_is_exact(folder, default_device="cpu"):
    for layout in NAMES:
        (net, batches), reference = float32_job(layout), float32_job(layout)[0]
        expected = toy.plain(reference, batches)
        named = {"pipeline": "pipeline:microbatches=1", "spmd": SPMD}.get(layout, layout)
        with torch.device(default_device), toy.trainer(net, layout=named, shares=(2, 1), ema=0.5) as trainer:
            got = [trainer.step(batch).loss for batch in batches]
            trainer.save(folder / layout)
            trainer.load(folder / layout)
            trainer.evaluate(batches)
            trainer.predict(batches[0][0])
        toy.assert_close(got, expected, 1e-5)
        toy.assert_close(net.state_dict(), reference.state_dict(), 1e-5)


@distributed("mps,cpu")
def test_every_layout_is_exact_on_mps(tmp_path):
    assert_every_layout_is_exact(tmp_path)


@pytest.mark.thorough
@distributed("cuda:0,cuda:1")
def test_every_layout_is_exact_with_a_gpu_as_torchs_default_device(tmp_path):
    assert_every_layout_is_exact(tmp_path, "cuda")


@pytest.mark.thorough
@distributed("mps")
def test_mps_is_measured_its_generator_is_resumed_and_float64_is_refused(tmp_path):
    def build():
        return toy.trainer(toy.model().float())

    with build() as trainer:
        assert 0 < inside.state(trainer).budgets[0] <= torch.mps.recommended_max_memory()
        trainer.save(tmp_path / "checkpoint")
        drawn = torch.rand(3, device="mps")
    with build() as trainer:
        trainer.load(tmp_path / "checkpoint")
        assert torch.equal(torch.rand(3, device="mps"), drawn)
    with pytest.raises(oddfleet.Error, match=r"0\.weight is in float64, which mps lacks"):
        toy.trainer()


def _labelled(model, batch):
    logits = model(batch[0])
    return oddfleet.Loss(F.cross_entropy(logits, batch[1]), metrics={"confidence": logits.softmax(-1).amax(-1).mean()})


def _own_count(model, batch):
    counted = batch[1] >= 0
    return (model(batch[0]).square().sum(1) * counted).sum() / counted.sum(), counted.sum()


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="only the stand-in counts the waits")
@distributed("cuda:0,cuda:1")
def test_a_step_waits_for_the_gpu_once():
    from tests.hostcuda import runtime

    batch = toy.batch()[0], torch.tensor([0, 1, 1] * 4)
    for layout in ("data", "sharded"):
        with toy.trainer(None, _labelled, layout=layout, shares=(1, 1), microbatch_size=3, clip_norm=1) as trainer:
            for _ in range(3):
                before = runtime.host_syncs()
                trainer.step(batch)
            assert runtime.host_syncs() - before == 1, layout


def _two_counts(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1]) + F.cross_entropy(2 * logits, batch[2])


@distributed("cuda:0,cuda:1")
def test_results_that_are_read_with_the_norm_can_still_repeat_the_step():
    full, few, none = map(torch.tensor, ([0, 1] * 6, [-100] * 4 + [1] * 8, [-100] * 6 + [1] * 6))
    cases = [
        (_own_count, lambda model, batch: _own_count(model, batch)[0], [(full,), (none,), (few,)]),
        (_two_counts, _two_counts, [(full, full), (few, few), (full, few), (few, full)]),
    ]
    for (loss, plain_loss, labels), layout, shares in itertools.product(cases, ("data", "sharded"), ((1, 1), (1, 0))):
        batches = [(toy.batch(step)[0], *each) for step, each in enumerate(labels)]
        reference = toy.model()
        expected = toy.plain(reference, batches, plain_loss)
        with toy.trainer(None, loss, layout=layout, shares=shares) as trainer:
            results = [trainer.step(batch) for batch in batches]
            toy.assert_close(trainer.state_dict(), reference.state_dict() if rank() == 0 else {})
        toy.assert_close([result.loss for result in results], expected)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
        toy.assert_close(results[-1].grad_norm, norm.item())


@distributed("cuda:0,cpu")
def test_a_count_that_is_read_late_may_turn_out_to_be_zero():
    labels = [[0, 1, -100] * 4, [-100] * 6 + [1] * 6, [0, 1] * 6]
    batches = [(toy.batch(step)[0], torch.tensor(each)) for step, each in enumerate(labels)]
    expected = toy.plain(toy.model(), batches, lambda model, batch: _own_count(model, batch)[0])
    toy.assert_close(losses(toy.trainer(None, _own_count, shares=(1, 1)), batches), expected)
