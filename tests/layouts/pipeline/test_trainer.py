"""The rest of the trainer, under a pipeline."""

import collections
import copy
from unittest import mock

import numpy
import pytest
import safetensors.torch
import torch
import transformers

import oddfleet
from oddfleet.comm.group import Group
from oddfleet.layouts.pipeline import program
from tests import hf_models as hf
from tests import inside, toy
from tests.clock import wind
from tests.layouts.pipeline import models
from tests.ranks import assert_refused, attempt, distributed, on_ranks, rank


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)


def losses(trainer, steps):
    return [trainer.step(toy.batch(step)).loss for step in steps]


@distributed(3)
def test_a_rank_keeps_only_its_stage_and_the_model_is_guarded_until_close():
    model, reference = models.deep(), models.deep()
    optimizer = adam(model)
    with oddfleet.Trainer(model, optimizer, toy.loss, layout="pipeline:cuts=2/5,order=1/2/0") as trainer:
        toy.assert_close(losses(trainer, range(2)), toy.plain(reference, map(toy.batch, range(2)), optimizer=adam))
        mine = list(model[[6, 0, 2][rank()] : [7, 1, 5][rank()]].parameters())
        assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, mine)]
        assert set(optimizer.state) == set(mine)
        assert sum(p.untyped_storage().nbytes() > 8 for p in model.parameters()) == len(mine)
        assert trainer.plan.layout == "pipeline"
        assert "begins at" in str(trainer.plan)
        for direct in (
            lambda: model(toy.batch()[0]),
            lambda: model[0 if rank() != 1 else 6](toy.batch()[0]),
            model.state_dict,
        ):
            with pytest.raises(oddfleet.Error, match=r"trainer\.predict.*trainer\.state_dict"):
                direct()
        again = oddfleet.Trainer(twin := models.deep(), adam(twin), toy.loss, layout=trainer.plan)
        assert again.plan.options.removesuffix(",stages=eager").endswith("cuts=2/5,order=1/2/0")
    toy.assert_close(model.state_dict(), reference.state_dict())
    assert len(optimizer.state) == 8


@distributed(2)
def test_checkpoints_go_to_and_from_other_layouts(tmp_path):
    reference = models.Tied().double()
    start, expected = toy.snapshot(reference), toy.plain(reference, map(toy.batch, range(8)), optimizer=adam)
    got = []
    for turn, layout in enumerate(["pipeline", "data", "pipeline:schedule=zb-v", "sharded"]):
        with toy.trainer(models.Tied().double(), optimizer=adam, layout=layout, shares=(1, 2), ema=0.5) as trainer:
            trainer.load(tmp_path) if turn else trainer.load_state_dict(start)
            got += losses(trainer, range(2 * turn, 2 * turn + 2))
            trainer.save(tmp_path)
            assert trainer.evaluate([toy.batch()], weights="ema").loss != trainer.evaluate([toy.batch()]).loss
    toy.assert_close(got, expected)


@distributed(2)
def test_evaluation_counts_each_row_once_before_any_step_too():
    model, (x, y) = models.deep(), toy.batch(rows=23)
    reference = copy.deepcopy(model)
    with toy.trainer(model, layout="pipeline:microbatches=3", shares=(1, 1)) as trainer:
        batches = trainer.batches(toy.dataset(23), 10, shuffle=False)
        for _ in range(2):
            toy.assert_close(trainer.predict(x), reference(x).detach())
            toy.assert_close(trainer.evaluate(batches).loss, toy.loss(reference, (x, y)).item())
            if not trainer.steps:
                toy.assert_close(
                    [trainer.step(b).loss for b in batches],
                    toy.plain(reference, zip(x.split(10), y.split(10), strict=True)),
                )


@distributed(2)
def test_lora_on_a_meta_model_trains_generates_and_exports(tmp_path):
    if rank() == 0:
        hf.gpt2().save_pretrained(tmp_path / "base")
    toy.trainer().close()  # Until the files are there.
    reference = hf.lora(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base"))
    with torch.device("meta"):
        base = hf.gpt2()
    model = hf.lora(hf.checkpointed(base))
    adapters = {name: p.detach().clone() for name, p in reference.named_parameters() if p.requires_grad}
    model.load_state_dict(adapters, strict=False, assign=True)
    trainer = toy.trainer(model, None, layout="pipeline:microbatches=2", shares=(1, 1), weights=tmp_path / "base")
    results = [trainer.step(hf.text(0)) for _ in range(2)]
    expected = toy.plain(reference, [hf.text(0)] * 2, lambda m, batch: m(**batch).loss)
    toy.assert_close([result.loss for result in results], expected, 1e-5)
    copies = dict(inside.parallelism(trainer).layout._tied._copies)
    trainer.evaluate([hf.text(0)])
    assert [copy is inside.parallelism(trainer).layout._tied._copies[name] for name, copy in copies.items()] == [
        True
    ] * rank()  # Frozen.

    def generate(model, ids):
        return model.generate(input_ids=ids, max_new_tokens=5, do_sample=False)

    ids = hf.text(0)["input_ids"]
    assert torch.equal(trainer.predict(ids, generate), generate(reference.eval(), ids))
    toy.assert_close(trainer.predict({"input_ids": ids}).logits, reference(input_ids=ids).logits, 1e-5)
    trainer.export(tmp_path / "out")
    exported = safetensors.torch.load_file(tmp_path / "out" / "adapter_model.safetensors")
    trained = [p for p in reference.parameters() if p.requires_grad]
    toy.assert_close([exported[key] for key in sorted(exported)], trained, 1e-5)
    trainer.close()
    with pytest.raises(oddfleet.Error, match="trainer is closed"):
        model(input_ids=ids)


@distributed(2)
def test_precision_is_near_to_autocast():
    for precision, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):

        def loss(model, batch, dtype=dtype):
            with torch.autocast("cpu", dtype):
                return toy.loss(model, batch)

        model, batches = models.Skips(), [tuple(x.float() for x in toy.batch(step)) for step in range(3)]
        reference = copy.deepcopy(model)
        with toy.trainer(model, layout="pipeline", shares=(1, 1), precision=precision) as trainer:
            inside.state(trainer).scale.loss_scale = 256
            toy.assert_close([trainer.step(batch).loss for batch in batches], toy.plain(reference, batches, loss), 2e-2)
        toy.assert_close(model.state_dict(), reference.state_dict(), 2e-2)


@distributed(2)
def test_a_random_value_is_drawn_once_for_all_stages():
    def loss(model, batch):
        noise = torch.randn_like(batch[0])
        return (model(noise)[:, :1] * 0 + model[1](noise.clone()) - noise.relu()).abs().mean() + model(noise).mean() * 0

    with toy.trainer(models.deep(), loss, layout="pipeline:activations=recompute", shares=(1, 1)) as trainer:
        assert losses(trainer, range(2)) == [0, 0]


@distributed(2)
def test_batch_norm_in_microbatches_that_were_asked_for_reaches_all_ranks():
    model = toy.model(torch.nn.BatchNorm1d(8))
    reference = copy.deepcopy(model)
    for part in toy.batch()[0].chunk(2):
        reference(part)
    trainer = toy.trainer(model, layout="pipeline:microbatches=2", shares=(1, 1))
    trainer.step(toy.batch())
    toy.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


@distributed(4)
def test_batch_norm_takes_its_running_statistics_where_a_replica_gets_a_single_row():
    for tracks in (True, False):
        model, (x, y) = toy.model(torch.nn.BatchNorm1d(8, track_running_stats=tracks)), toy.batch(rows=4)
        reference = copy.deepcopy(model)

        def loss(model, _, tracks=tracks, x=x, y=y):
            alone = copy.deepcopy(dict(model.named_buffers()))
            first = torch.func.functional_call(model.eval(), alone, x[:1]) if tracks else model[2:](model[1].bias[None])
            return torch.nn.functional.mse_loss(torch.cat([first, model.train()(x[1:])]), y)

        with toy.trainer(model, layout="pipeline:replicas=2", shares=(1, 1, 3, 3), split="always") as trainer:
            (batch,) = trainer.batches(toy.dataset(4), 4, shuffle=False)
            toy.assert_close([trainer.step(batch).loss], toy.plain(reference, [None], loss))
        toy.assert_close([*model.parameters()], [*reference.parameters()])
        assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_batch_norm_on_a_whole_batch_of_one_row_is_refused():
    with pytest.raises(oddfleet.Error, match="a single value a channel"):
        toy.trainer(toy.model(torch.nn.BatchNorm1d(8)), layout="pipeline").step(toy.batch(rows=1))


@distributed(4)
def test_replicas_are_joined_by_any_sync_and_resume(tmp_path):
    for sync in ("powersgd:rank=1", "powergossip", "diloco:every=2"):

        def trainer(shares, sync=sync):
            return toy.trainer(
                models.deep(), layout="pipeline:replicas=2,microbatches=2", sync=sync, shares=shares, clip_norm=0.5
            )

        with trainer((2, 2, 1, 1)) as first:
            losses(first, range(3))
            first.save(tmp_path / sync[:7])
            later, state = losses(first, range(3, 6)), first.state_dict()
            first.evaluate([toy.batch()], weights="local")
            assert first.state_dict(weights="local").keys() == models.deep().state_dict().keys()
        with trainer((2, 2, 1, 1)) as second:
            second.load(tmp_path / sync[:7])
            assert losses(second, range(3, 6)) == later
            toy.assert_close(second.state_dict(), state, 0)


def under_gossip(layout, shares):
    with toy.trainer(models.deep(), layout=layout, sync="gossip", shares=shares, clip_norm=0.5) as trainer:
        return losses(trainer, range(4)), trainer.state_dict()


def test_a_pipeline_gossips_as_a_whole_replica_does():
    whole = on_ranks(2, under_gossip, "data", (2, 1))
    toy.assert_close(on_ranks(4, under_gossip, "pipeline:replicas=2,microbatches=2", (2, 2, 1, 1))[::2], whole)


@distributed(2)
def test_a_first_evaluation_of_the_average_leaves_the_weights(tmp_path):
    with toy.trainer(models.deep(), ema=0.9, shares=(1, 1)) as whole:
        losses(whole, range(3))
        whole.save(tmp_path)
        expected = whole.evaluate([toy.batch()], weights="ema").loss, whole.state_dict()
    with torch.device("meta"):
        model = models.deep()
    with toy.trainer(model, ema=0.9, shares=(1, 5), layout="pipeline") as trainer:
        trainer.load(tmp_path)
        toy.assert_close((trainer.evaluate(iter([toy.batch()]), weights="ema").loss, trainer.state_dict()), expected)


@distributed(2)
def test_a_compiled_model_a_growing_optimizer_and_the_users_autocast():
    def train(model, optimizer, step):
        step(toy.batch())
        optimizer.param_groups[0]["params"] += list(model[2:].parameters())
        return step(toy.batch())

    def run(layout):
        model = models.deep()
        optimizer = toy.sgd(model[0])
        if layout == "pipeline":
            model.compile()
        with oddfleet.Trainer(model, optimizer, toy.loss, layout=layout, shares=(1, 1), clip_norm=0.1) as trainer:
            return train(model, optimizer, trainer.step).grad_norm, trainer.predict(toy.batch()[0])

    toy.assert_close(run("pipeline"), run("data"))
    model, x = models.deep().float(), toy.batch()[0].float()
    with torch.autocast("cpu"):
        expected = model(x).detach()
        with toy.trainer(model, lambda m, x: m(x).float().mean() * 0, layout="pipeline", shares=(1, 1)) as trainer:
            trainer.step(x), trainer.step(x)
            toy.assert_close(trainer.predict(x), expected, 2e-2)


def test_state_that_cannot_be_saved_may_stay_where_it_is():
    model = toy.model()
    optimizer = toy.sgd(model)
    optimizer.state[model[0].weight]["history"] = collections.deque()
    assert not oddfleet.Trainer(model, optimizer, toy.loss, layout="pipeline").step(toy.batch()).skipped


class Slow(torch.autograd.Function):
    seconds_per_sample = 0

    @staticmethod
    def forward(ctx, x):
        if not torch.compiler.is_compiling():
            wind(Slow.seconds_per_sample * len(x))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@distributed(2)
def test_the_cuts_follow_a_rank_that_slows_down():
    def build():
        model = models.deep(8)
        for layer in model[::2]:
            layer.register_forward_hook(lambda *arguments: Slow.apply(arguments[2]))
        return model

    expected = toy.plain(build(), map(toy.batch, range(16)), optimizer=adam)
    Slow.seconds_per_sample = 10
    with toy.trainer(build(), optimizer=adam, layout="pipeline:microbatches=4,order=0/1") as trainer:
        got, before = losses(trainer, [0]), trainer.plan.shares
        assert before == pytest.approx((0.5, 0.5), abs=0.15)
        Slow.seconds_per_sample = [10, 200][rank()]
        toy.assert_close(got + losses(trainer, range(1, 16)), expected)
        assert trainer.plan.shares[1] < 0.3


def run_out_once():
    add, calls = program._Linear.add_gradients.__func__, []

    def cramped(cls, *arguments):
        calls.append(None)
        if rank() == 1 and len(calls) == 3:
            raise torch.OutOfMemoryError("out of memory")
        add(cls, *arguments)

    program._Linear.add_gradients = classmethod(cramped)
    with toy.trainer(models.deep(), layout="pipeline:microbatches=4", shares=(1, 1)) as trainer:
        return losses(trainer, range(2))


def test_running_out_of_memory_in_a_pass_is_a_retry():
    for got in on_ranks(2, run_out_once):
        toy.assert_close(got, toy.plain(models.deep(), map(toy.batch, range(2))))


class Coupled(torch.optim.SGD):
    def step(self):
        gradients = [p.grad for p in self.param_groups[0]["params"]]
        torch._foreach_div_(gradients, sum(gradient.norm() for gradient in gradients))
        super().step()


def branching(model, batch):
    output = model(batch[0])
    return output.mean() if output.sum() > 0 else output.max()


def fail_in_the_last_w():
    add, calls = program._Linear.add_gradients.__func__, []

    def failing(cls, *arguments):
        calls.append(None)
        if rank() == 2 and len(calls) == 4:
            raise ValueError("a broken kernel")
        add(cls, *arguments)

    model = models.deep(3)
    before, trainer = (
        toy.snapshot(model),
        toy.trainer(model, layout="pipeline:schedule=zb-h1,microbatches=4", shares=(1, 1, 1)),
    )
    program._Linear.add_gradients = classmethod(failing)
    try:
        trainer.step(toy.batch())
    finally:
        program._Linear.add_gradients = classmethod(add)
        toy.assert_close(trainer.state_dict() or before, before, 0)


def step(model=models.deep, batch=toy.batch, **options):
    toy.trainer(model(), **{"layout": "pipeline", "shares": (1, 1, 1)} | options).step(batch())


MISTAKES = {
    "an unknown module": (lambda: step(layout="pipeline:cuts=2/middle"), ["'middle'", "no module", "leave cuts out"]),
    "too few cuts": (lambda: step(layout="pipeline:cuts=2"), ["names 1 modules", "needs 2"]),
    "cuts out of order": (lambda: step(layout="pipeline:cuts=4/2"), ["The cut at 2", "order in which they run"]),
    "a wrong order": (lambda: step(layout="pipeline:order=0/1"), ["order=2/1/0"]),
    "too many stages": (lambda: step(toy.model), ["2 stages at most", "data or sharded"]),
    "replicas that don't divide": (lambda: step(layout="pipeline:replicas=2"), ["replicas=2", "3 in all"]),
    "a branch on an activation": (
        lambda: step(loss=branching, layout="pipeline:stages=captured"),
        ["if output.sum() > 0", "data and sharded"],
    ),
    "a coupled optimizer": (lambda: step(optimizer=lambda m: Coupled(m.parameters())), ["Coupled", "layout data"]),
    "too little memory": (lambda: step(memory=100), ["doesn't fit", "85 B"]),
    "another batch": (lambda: step(batch=lambda: toy.batch(rank() // 2, 12 + rank() // 2)), ["another batch"]),
    "another loss": (lambda: step(loss=lambda m, b: m(b[0][:, None] if rank() else b[0]).sum()), ["something else"]),
    "an error in a trailing W": (fail_in_the_last_w, ["a broken kernel"]),
}


def all_mistakes():
    return {name: attempt(mistake) for name, (mistake, _) in MISTAKES.items()}


@pytest.fixture(scope="module")
def refusals():
    return on_ranks(3, all_mistakes)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_ends_every_rank_with_its_cause(refusals, name):
    results = [by_name[name] for by_name in refusals]
    if name == "an error in a trailing W":
        assert results.pop().message == "a broken kernel"
    assert_refused(results, *MISTAKES[name][1])


@distributed(2)
def test_the_norm_travels_with_the_statistics_unless_the_script_runs_in_between():
    def topics_of(run):
        with mock.patch.object(Group, "exchange", autospec=True, side_effect=Group.exchange) as exchange:
            norms.append(run().grad_norm)
        return [call.args[1] for call in exchange.call_args_list]

    def in_two_halves():
        trainer.backward(toy.batch(), last=True)
        return trainer.update()

    norms = []
    trainer = toy.trainer(optimizer=lambda net: torch.optim.SGD(net.parameters(), 0), layout="pipeline", shares=(1, 1))
    assert "the norm of the gradient" not in topics_of(lambda: trainer.step(toy.batch()))
    assert "the norm of the gradient" in topics_of(in_two_halves)
    toy.loss(net := toy.model(), toy.batch()).backward()
    toy.assert_close(norms, [torch.nn.utils.get_total_norm([p.grad for p in net.parameters()]).item()] * 2)


@distributed(2)
def test_the_norm_is_that_of_the_gradient_after_its_hooks():
    def with_a_hook():
        net = toy.model()
        net[0].weight.register_hook(lambda gradient: 3 * gradient)
        return net

    toy.loss(net := with_a_hook(), toy.batch()).backward()
    expected = torch.nn.utils.get_total_norm([p.grad for p in net.parameters()]).item()
    for layout in ("pipeline", "sharded"):
        with toy.trainer(with_a_hook(), layout=layout, shares=(1, 1)) as trainer:
            toy.assert_close(trainer.step(toy.batch()).grad_norm, expected)


@pytest.mark.parametrize("layout", ["pipeline:microbatches=3,stages=captured", "pipeline:replicas=2", "spmd"])
@distributed(2)
def test_noise_from_numpy_differs_between_the_samples(layout):
    def loss(model, batch):
        noise = torch.from_numpy(numpy.random.rand(len(batch[0])))
        return oddfleet.Loss(toy.loss(model, batch), carry=noise + 0 * model(batch[0])[:, 0])

    with toy.trainer(loss=loss, layout=layout, shares=(1, 1)) as trainer:
        noise = [trainer.step(toy.batch()).carry for _ in range(2)]
    assert len(torch.cat(noise).unique()) == 24
