"""What the layout promises beyond exact steps: its traffic, its memory, inference, checkpoints and refusals."""

import copy
import functools
import re
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import oddfleet
from oddfleet.data.loss import graph_nodes
from oddfleet.layouts.sharded import rounds
from oddfleet.state import memory
from tests import hf_models as hf
from tests import inside, mixtures, toy
from tests.layouts.sharded import models
from tests.ranks import assert_refused, attempt, distributed, rank

BATCHES = [toy.batch(step) for step in range(4)]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def size_bytes(parameters):
    return sum(parameter.nbytes for parameter in parameters)


def model_sizes_sent(layout, net=None, **options):
    net = net or models.stack(96, 8)
    with toy.trainer(net, layout=layout, **{"shares": (1, 1)} | options) as trainer:
        return [trainer.step(batch) for batch in BATCHES[:2]][-1].bytes_sent / size_bytes(net.parameters())


@distributed(2)
def test_a_rank_sends_no_more_than_it_must():
    assert model_sizes_sent("sharded:keep=none") == pytest.approx(1.5 - 0.5 / 8, abs=0.02)
    assert model_sizes_sent("sharded:keep=forward") == pytest.approx(1, abs=0.02)
    assert model_sizes_sent("sharded", microbatch_size=2) == pytest.approx(0.5 + 3 * 0.5, abs=0.03)
    assert model_sizes_sent("sharded:keep=forward", shares=(1, 0)) == pytest.approx(0.5, abs=0.02)
    for keep, expected in [("forward", 0.5), ("all", 0)]:
        net = models.stack(96, 8)
        net.blocks.requires_grad_(False)
        assert model_sizes_sent(f"sharded:keep={keep}", net) == pytest.approx(expected, abs=0.02)


def gathered_blocks(keep, frozen):
    """How many blocks' whole weights, or copies of them, are alive at the end of forward and of backward."""
    net, weights, counts = models.stack(8, 5).float(), [], []
    net.blocks.requires_grad_(not frozen)

    def note(layer, _, output):
        weights.append(StorageWeakRef(layer.weight.untyped_storage()))

    def count(*_):
        if not inside.is_a_trial():
            counts.append(sum(not weight.expired() for weight in weights))

    def loss(model, batch):
        weights.clear()
        (x := batch[0].float().requires_grad_()).register_hook(count)
        mean = model(x).square().mean()
        count()
        return mean

    for block in net.blocks:
        block.layer.register_forward_hook(note)
    with toy.trainer(net, loss, layout=f"sharded:keep={keep}", shares=(1, 1)) as trainer:
        trainer.step(toy.batch())
    return counts[-2:]


@distributed(2)
def test_gathered_weights_are_freed_as_keep_says():
    assert gathered_blocks("none", frozen=False) == [1, 0]
    assert gathered_blocks("none", frozen=True) == [1, 0]
    assert gathered_blocks("forward", frozen=False) == [5, 0]
    assert gathered_blocks("all", frozen=False) == [5, 5]


@distributed(2)
def test_autocasts_copies_are_not_kept_and_give_the_same_result():
    def run(layout, precision):
        net, saved = models.stack(8, 4).float(), []
        net.blocks[0].requires_grad_(False)

        def loss(model, batch):
            mean = model(batch[0].float()).float().square().mean()
            nodes = graph_nodes(mean)
            packed = [node._raw_saved_mat2.data for node in nodes if hasattr(node, "_raw_saved_mat2")]
            saved[:] = [entry for entry in packed if entry is not None and not callable(entry)]
            return mean

        with toy.trainer(net, loss, layout=layout, precision=precision, shares=(1, 1), clip_norm=0.5) as trainer:
            return [trainer.step(batch).loss for batch in BATCHES], len(saved)

    for precision in ("bf16", "fp16"):
        (losses, saved), (expected, _) = run("sharded:keep=none", precision), run("data", precision)
        assert losses == pytest.approx(expected, rel=1e-5)
        assert saved == 0


@distributed(2)
def test_storage_follows_the_budgets_or_the_option_and_frozen_weights_are_split_too():
    def stored(**options):
        net = models.stack(64, 8)
        net.blocks[:4].requires_grad_(False)
        optimizer = adamw(net)
        with oddfleet.Trainer(net, optimizer, toy.loss, **options) as trainer:
            trainer.step(toy.batch())
            assert f"Rank {rank()} stores" in str(trainer.plan)
            assert len(optimizer.state) == sum(p.requires_grad for p in optimizer.param_groups[0]["params"])
            return size_bytes(optimizer.param_groups[0]["params"]) / size_bytes(net.parameters())

    expected = pytest.approx([0.75, 0.25][rank()], abs=0.01)
    memory.device_memory = memory.host_memory = lambda *_: memory.Memory(
        10**10, 10**10
    )  # Or the ranks may see it at different moments.
    assert stored(layout="sharded", memory="30GB,10GB") == expected
    assert stored(layout="sharded", memory=[30e9, 10e9][rank()]) == expected
    assert stored(layout=oddfleet.Sharded(storage=(3, 1)), shares=(1, 3)) == expected
    assert stored(layout="sharded") == pytest.approx(0.5, abs=0.01)
    with pytest.warns(UserWarning, match="applied to tensors alone") if rank() == 0 else warnings.catch_warnings():
        assert stored(layout="sharded", memory=(3e6, 1e6)) == expected


@distributed(2)
def test_tight_budgets_get_less_keep_and_microbatches():
    warnings.simplefilter("ignore")
    batches = [toy.batch(0, rows=64), toy.batch(1, rows=2)]  # The second shows the first's update.
    expected = toy.plain(models.stack(64, 16), batches, optimizer=adamw)
    for budget, keep in [("3MB", "all"), ("1.6MB", "none")]:
        rows = []

        def loss(model, batch, rows=rows):
            rows.append(len(batch[0]))
            return toy.loss(model, batch)

        with toy.trainer(models.stack(64, 16), loss, adamw, layout="sharded", memory=budget, shares=(1, 1)) as trainer:
            toy.assert_close([trainer.step(batch).loss for batch in batches], expected)
            assert f"keep={keep}" in str(trainer.plan)
            assert rows[-2] < 32


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@distributed(2)
def test_budgets_hold_for_resident_memory_from_filling_to_exporting(tmp_path):
    def resident_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def loss(model, batch):
        return toy.loss(model, [part.float() for part in batch])

    with torch.device("meta"):
        net = models.Stack(1024, 20)  # 84 MB, and 336 MB in training.
    budget = resident_bytes("VmRSS") + [454e6, 174e6][rank()]
    with toy.trainer(net, loss, adamw, layout="sharded", memory=budget, shares=(1, 1)) as trainer:
        assert not any(trainer.step(batch).skipped for batch in BATCHES[:2])
        trainer.save(tmp_path / "checkpoint")
        trainer.load(tmp_path / "checkpoint")
        trainer.export(tmp_path / "weights")
    assert resident_bytes("VmHWM") < budget


@pytest.mark.thorough
@distributed(2)
def test_mixed_dtypes_muon_and_a_compiled_model_train_as_under_the_data_layout():
    def mixed():
        net = models.stack(5, 2)
        net.blocks[0].gain = nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
        net.blocks[0].norm.register_forward_hook(lambda _, __, output: output * net.blocks[0].gain)
        return net

    def muon(net):
        matrices, others = ([p for p in net.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
        return [torch.optim.Muon(matrices, lr=0.01), torch.optim.SGD(others, lr=0.1)]

    graphs = []

    def compiled():
        return torch.compile(models.stack(), backend=lambda graph, _: graphs.append(graph) or graph)

    for build, optimizer in [(mixed, toy.sgd), (models.stack, muon), (compiled, toy.sgd)]:
        losses = []
        for layout in ("data", "sharded:keep=none"):
            with toy.trainer(build(), optimizer=optimizer, layout=layout, shares=(2, 1)) as trainer:
                losses.append([trainer.step(batch).loss for batch in BATCHES[:2]])
                graphs.clear()
                losses[-1].append(trainer.step(BATCHES[2]).loss)
                assert not graphs
        toy.assert_close(*losses)


@distributed(2)
def test_units_that_fall_out_of_use_stop_travelling():
    rounds._REVIEW_PASSES = 1
    with toy.trainer(models.stack(64, 4), models.reordered_loss, layout="sharded", shares=(1, 1)) as trainer:
        sent = [trainer.step((*toy.batch(), order)).bytes_sent for order in [(0, 1, 2, 3)] + [(2,)] * 3]
    assert sent[-1] < 0.35 * sent[0]


@distributed(2)
def test_bad_input_is_refused_on_every_rank():
    warnings.simplefilter("ignore")

    def refused(words, loss=toy.loss, optimizer=adamw, net=None, batch=toy.batch, **options):
        def run():
            given = {"layout": "sharded", "shares": (1, 1)} | options
            with toy.trainer(net or models.stack(64, 8), loss, optimizer, **given) as trainer:
                for step in range(3):
                    trainer.step(batch(step))

        assert_refused([attempt(run)], *words)

    def crossed(model, batch, since=0):
        return model(batch[0], (0, 2, 1) if rank() and batch[2] >= since else (0, 1, 2)).mean()

    def clamping(model, batch):
        model.blocks[1].layer.weight.data.clamp_(-0.01, 0.01)
        return toy.loss(model, batch)

    class Normalised(torch.optim.SGD):
        def step(self):
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
            super().step()

    refused(["does not fit", "needs 1.11 MB", "have 1 MB", "budget is 500 kB"], memory="500kB")
    refused(["storage=1:3", "Rank 1", "75%", "leave out storage="], layout="sharded:storage=1:3", memory="9MB,900kB")
    refused(["does not fit", "set keep=none"], layout="sharded:keep=all", memory="900kB")
    refused(["one row's activations"], lambda m, b: m(b[0][:, None].expand(-1, 500, -1)).mean(), memory="2MB")
    refused(["does not fit", "needs 1.11 MB on every rank", "layout='sharded'"], layout="data", memory="1MB")
    with torch.device("meta"):
        giants = [models.Stack(2**20, 4) for _ in range(2)]
    refused(["does not fit", "needs 70.4 TB"], net=giants[0])
    refused(["does not fit", "needs 70.4 TB"], net=giants[1], layout="data")
    refused(["3 entries for 2 ranks"], layout="sharded:storage=1:1:1")
    refused(["storage", "not all 0"], layout="sharded:storage=0:0")
    refused(["Normalised", "layout data"], optimizer=lambda net: Normalised(net.parameters(), lr=0.1))
    refused(["changes blocks.1.layer.weight in place"], clamping)
    for since, keep in [(0, "all"), (2, "none"), (2, "all")]:
        loss, layout = functools.partial(crossed, since=since), f"sharded:keep={keep}"
        net = models.stack(64, 3)  # More blocks would travel together.
        refused(
            ["used blocks.1 before blocks.2"], loss, net=net, batch=lambda step: (*toy.batch(step), step), layout=layout
        )

    net = models.stack()
    with toy.trainer(net, layout="sharded") as trainer:
        assert_refused([attempt(net, toy.batch()[0])], "trainer.predict")
        trainer.step(toy.batch())
        net.first.requires_grad_(rank() == 0)
        assert_refused([attempt(trainer.step, toy.batch())], "parameters that they train")


@distributed(3)
def test_inference_sees_the_present_weights():
    for keep in ("none", "all"):
        net, plain = models.stack(), models.stack()
        for each in (net, plain):
            each.blocks[0].requires_grad_(False)
        first, x = toy.snapshot(plain), toy.batch(9)[0]
        with toy.trainer(net, layout=f"sharded:keep={keep},storage=2:0:1", shares=(1, 2, 0), ema=0.9) as trainer:
            toy.assert_close(trainer.predict(x), plain(x))
            toy.assert_close([trainer.step(batch).loss for batch in BATCHES], toy.plain(plain, BATCHES))
            expected = toy.loss(plain, toy.batch(rows=103)).item()
            toy.assert_close(trainer.evaluate(trainer.batches(toy.dataset(103), 50)).loss, expected)
            assert not torch.allclose(trainer.predict(x, weights="ema"), plain(x))
            toy.assert_close(trainer.predict(x), plain(x))
            plain.load_state_dict(changed := {name: value + 0.1 for name, value in first.items()})
            trainer.load_state_dict(changed)
            toy.assert_close(trainer.predict(x), plain(x))


@distributed(2)
def test_generation_may_end_at_different_lengths():
    plain = hf.gpt2().double().eval()
    prompts = torch.tensor([[5, 6, 7], [9, 20, 11]])
    end = int(plain.generate(prompts[:1], max_new_tokens=1)[0, -1])

    def generate(model, ids):
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, eos_token_id=end)

    expected = generate(plain, prompts)
    assert (expected[0, 4:] == 0).all()
    assert (expected[1] != 0).all()
    for keep in ("none", "forward"):
        with toy.trainer(copy.deepcopy(plain), None, layout=f"sharded:keep={keep}", shares=(1, 1)) as trainer:
            assert torch.equal(trainer.predict(prompts, generate), expected)


@distributed(4)
def test_replicas_take_any_sync(tmp_path):
    def make(sync):
        return toy.trainer(models.stack(), layout="sharded:replicas=2,storage=2:1", sync=sync, shares=(1, 2, 2, 1))

    def finish(trainer):
        return trainer.step(BATCHES[3]).loss, trainer.evaluate([all_rows]).loss

    all_rows = [torch.cat(parts) for parts in zip(*BATCHES, strict=True)]
    for sync in ("powersgd:rank=1", "diloco:every=2"):
        with make(sync) as trainer:
            for batch in BATCHES[:3]:
                trainer.step(batch)
            trainer.save(tmp_path, overwrite=True)
            whole = finish(trainer)
        with make(sync) as trainer:
            trainer.load(tmp_path)
            assert finish(trainer) == whole
        assert whole[1] < toy.loss(models.stack(), all_rows)


@distributed(2)
def test_a_meta_model_trains_and_resumes_under_other_layouts(tmp_path):
    def on_meta():
        torch.manual_seed(0)
        with torch.device("meta"):
            return models.Stack()

    def loss(model, batch):
        return toy.loss(model, [part.float() for part in batch])

    torch.manual_seed(0)
    expected = toy.plain(models.Stack(), BATCHES, loss, adamw)
    for step, layout in enumerate(["sharded:storage=3:1", "data", "sharded:storage=0:1,keep=none", "sharded"]):
        with toy.trainer(on_meta(), loss, adamw, layout=layout) as trainer:
            if step:
                trainer.load(tmp_path)
            toy.assert_close(trainer.step(BATCHES[step]).loss, expected[step], 1e-5)
            trainer.save(tmp_path)


@distributed(2)
def test_exports_are_what_an_unsplit_model_writes(tmp_path):
    def prompted():
        return peft.get_peft_model(hf.gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))

    builders = [
        hf.gpt2,
        hf.vit,
        mixtures.mixtral,
        lambda: hf.lora(hf.llama()),
        prompted,
        lambda: toy.model(nn.BatchNorm1d(8)),
    ]
    for number, build in enumerate(builders):
        folders = {layout: tmp_path / f"{number}-{layout}" for layout in ("data", "sharded")}
        for layout, folder in folders.items():
            torch.manual_seed(0)
            with toy.trainer(build(), layout=layout) as trainer:
                trainer.export(folder)
        assert sorted(path.name for path in folders["sharded"].iterdir()) == sorted(
            p.name for p in folders["data"].iterdir()
        )
        for path in folders["data"].glob("*.safetensors"):
            toy.assert_close(load_file(folders["sharded"] / path.name), load_file(path), 0)
        for path in folders["data"].glob("*config.json"):
            assert len((folders["sharded"] / path.name).read_text()) == len(path.read_text())
