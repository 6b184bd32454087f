"""Scripts that a plain split of the batch gets wrong. Each is written as for one process."""

import copy
import dataclasses
import functools
import math
import random

import numpy
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import oddfleet
from tests import hf_models as hf
from tests.ranks import rank
from tests.splitting.scripts import ROWS, STEPS, Script, entropy, labelled, mlp


@dataclasses.dataclass
class Case:
    make: object
    split_by: str
    """The layouts that must still use every rank. The others may keep the batch whole, with a notice."""
    refused_by: str
    """Those that may refuse it."""


CASES = {}
EVERY = "data sharded pipeline spmd"
EAGER = "data sharded"
GRAPHS = "pipeline spmd"
SPLIT = "sharded pipeline spmd"


def case(split_by=EVERY, refused_by="", **variants):
    """With `variants`, there is a case for each, whose value the function gets."""

    def enter(make):
        for name, value in variants.items() or [("", None)]:
            function = functools.partial(make, value) if variants else make
            CASES[f"{make.__name__} {name}".replace("_", " ").strip()] = Case(function, split_by, refused_by)
        return make

    return enter


# Terms and their counts. The first batch never shows what is special.


def _late_ignored():
    batches = labelled()
    batches[1][1][:2] = -100
    batches[2][1][3:] = -100  # All of the last rank's.
    return batches


def _masked():
    return [(*batch, torch.rand(ROWS) < (1 if step == 0 else 0.6)) for step, batch in enumerate(labelled())]


def _each(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


@case()
def class_weights():
    weight = torch.tensor([1.0, 1.0, 20.0])
    batches = [(x, y % (2 if step == 0 else 3)) for step, (x, y) in enumerate(labelled())]
    criterion = nn.CrossEntropyLoss(weight, label_smoothing=0.1)
    return Script(mlp(), lambda model, batch: criterion(model(batch[0]), batch[1]), batches)


@case()
def ignored_labels():
    return Script(mlp(), batches=_late_ignored())


@case(
    sum=lambda out, y: F.cross_entropy(out, y, reduction="sum") / 20,
    sum_over_the_length=lambda out, y: F.cross_entropy(out, y, reduction="sum") / len(y),
    two_counts=lambda out, y: F.cross_entropy(out, y) + F.nll_loss(out.log_softmax(1), y.clamp(min=0), ignore_index=0),
    count_and_mean=lambda out, y: F.cross_entropy(out, y) + 0.1 * out.square().mean(),
    all_kinds=lambda out, y: F.cross_entropy(out, y) + out.abs().sum() / 50 + out.square().sum() / len(y),
    root=lambda out, y: out.square().mean().sqrt(),
    flooding=lambda out, y: (F.cross_entropy(out, y) - 1.1).abs() + 1.1,
)
def terms(function):
    return Script(mlp(), lambda model, batch: function(model(batch[0]), batch[1]), _late_ignored())


@case(
    plain=lambda each, mask: (each * mask).sum() / mask.sum(),
    clamped=lambda each, mask: (each * mask).sum() / mask.sum().clamp(min=1),
    raised=lambda each, mask: (each * mask).sum() / (mask.sum() + 1e-6),
    picked=lambda each, mask: each[mask].mean(),
    read=lambda each, mask: (each * mask).sum() / mask.sum().item(),
)
def masked_mean(function):
    return Script(mlp(), lambda model, batch: function(_each(model, batch), batch[2]), _masked())


@case()
def a_penalty_on_the_weights_beside_a_sum():
    def loss(model, batch):
        return _each(model, batch).sum() / 10 + model[-1].weight.square().sum()

    return Script(mlp(), loss)


@case()
def a_noisy_sum():
    def loss(model, batch):
        return F.mse_loss(model(batch[0] + 0 * torch.randn_like(batch[0])), batch[0], reduction="sum") / 20

    return Script(mlp(outputs=6), loss)


@case()
def dice():
    def loss(model, batch):
        p, y = model(batch[0]).sigmoid(), F.one_hot(batch[1], 3)
        return (1 - (2 * (p * y).sum(0) + 1) / (p.sum(0) + y.sum(0) + 1)).mean()

    return Script(mlp(), loss)


@case()
def answers_outside_the_window():
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**hf.ENCODER, **hf.STEADY, vocab_size=32))
    batches = []
    for step in range(STEPS):
        starts, ends = torch.randint(6, (2, ROWS))
        starts[:step] = ends[: 2 * step] = 99
        batches.append({"input_ids": torch.randint(32, (ROWS, 6)), "start_positions": starts, "end_positions": ends})
    return Script(model, None, batches)


# Metrics.


def _with_metric(function):
    def loss(model, batch):
        scores = model(batch[0])
        mean = F.cross_entropy(scores, batch[1])
        return oddfleet.Loss(mean, metrics={"figure": function(scores.argmax(1), batch[1], mean.detach())})

    held_out = labelled(11, 1)[0]
    return Script(mlp(), loss, after=lambda step, loop: loop.evaluate(held_out))


def _f1(guess, y, _):
    hits = ((guess == 1) & (y == 1)).sum()
    return 2 * hits / ((guess == 1).sum() + (y == 1).sum()).clamp(min=1)


@case(
    count=lambda guess, y, _: (guess == y).sum(),
    accuracy=lambda guess, y, _: (guess == y).sum() / len(y),
    f1=_f1,
    perplexity=lambda guess, y, mean: mean.exp(),
)
def metric(function):
    return _with_metric(function)


@case(
    EAGER,
    GRAPHS,
    largest=lambda guess, y, _: (guess - y).max(),
    in_python=lambda guess, y, _: len(set(guess.tolist()) & set(y.tolist())),
    in_numpy=lambda guess, y, _: float(numpy.median((guess == y).numpy())),
    read=lambda guess, y, mean: math.exp(mean.item()),
    read_accuracy=lambda guess, y, _: (guess == y).sum().item() / len(y),
)
def a_metric(function):
    return _with_metric(function)


# Losses that couple samples.


def _mixup(model, batch, part=0.7):
    x, y = batch[0], F.one_hot(batch[1], 3).double()
    x, y = part * x + (1 - part) * x.flip(0), part * y + (1 - part) * y.flip(0)
    return F.cross_entropy(model(F.dropout(x, 1e-13)), y)


def _negatives(model, batch):
    left, right = F.normalize(model(batch[0])), F.normalize(model(batch[0].roll(1, 1)))
    return F.cross_entropy(5 * left @ right.T, torch.arange(len(left)))


@case(
    EAGER,
    mixup=_mixup,
    in_batch_negatives=_negatives,
    hardest=lambda model, batch: _each(model, batch).topk(2).values.mean(),
    sorted=lambda model, batch: _each(model, batch).sort().values[len(batch[1]) // 2 :].mean(),
    normalised=lambda model, batch: (lambda x: ((x - x.mean()) * x).mean())(_each(model, batch)),
    by_place=lambda model, batch: (_each(model, batch) * torch.arange(len(batch[1]))).mean(),
    the_first_alone=lambda model, batch: entropy(model, batch) + _each(model, batch)[0],
    hidden_by_a_zero=lambda model, batch: _mixup(model, batch, 1 - batch[2] / 10),
    from_the_third_step=lambda model, batch: _mixup(model, batch) if batch[2] > 1 else entropy(model, batch),
    on_every_other_step=lambda model, batch: _negatives(model, batch) if batch[2] % 2 else entropy(model, batch),
)
def coupled(loss):
    return Script(mlp(), loss, [(*batch, step) for step, batch in enumerate(labelled())])


@case(EAGER)
def preference_pairs():
    model = nn.Sequential(nn.Embedding(20, 6), mlp(outputs=20))
    reference = copy.deepcopy(model).requires_grad_(False)

    def score(network, ids):
        return network(ids[:, :-1]).log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))

    def loss(model, ids):
        chosen, rejected = (score(model, ids) - score(reference, ids)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    return Script(model, loss, [torch.randint(20, (2 * ROWS, 5)) for _ in range(STEPS)])


@case(EAGER, GRAPHS)
def a_critic_with_batch_norm():
    critic = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    return Script(mlp(), lambda m, b: critic(m(b[0])).square().mean(), outside=tuple(critic.buffers()))


@case(EAGER, GRAPHS)
def a_queue_of_negatives():
    queue = torch.randn(2 * ROWS, 3)

    def loss(model, batch):
        keys = model(batch[0])
        value = (keys @ queue.clone().T).logsumexp(1).mean()
        queue.copy_(torch.cat([keys.detach(), queue])[: len(queue)])
        return value

    return Script(mlp(), loss, outside=(queue,))


@case(EAGER)
def negatives_inside_the_model():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.scale = mlp(), mlp(), nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            return F.cross_entropy(self.left(x) @ self.right(x).T * self.scale, torch.arange(len(x)))

    return Script(Towers(), lambda model, batch: model(batch[0]))


@case(EAGER)
def negatives_behind_batch_norm():
    return Script(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), mlp()), _negatives)


@case("", GRAPHS)
def features_that_a_hook_keeps():
    model, kept = mlp(), []
    model[1].register_forward_hook(lambda module, inputs, output: kept.append(output))

    def loss(model, batch):
        kept.clear()
        return entropy(model, batch) + (kept[-1] @ kept[-1].T).square().mean()

    return Script(model, loss)


@case("", GRAPHS)
def a_hook_that_clips_an_activations_gradient():
    def loss(model, batch):
        scores = model(batch[0])
        scores.register_hook(lambda gradient: gradient / gradient.norm())
        return F.cross_entropy(scores, batch[1])

    return Script(mlp(), loss)


@case(EAGER, "spmd pipeline")
def a_seeded_generator():
    generator = torch.Generator().manual_seed(1)

    def loss(model, batch):
        return entropy(model, (batch[0] + torch.randn(batch[0].shape, generator=generator), batch[1]))

    return Script(mlp(), loss)


@case("")
def time_first():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lstm, self.head = nn.Embedding(10, 6), nn.LSTM(6, 8), nn.Linear(8, 10)

        def forward(self, ids):
            return self.head(self.lstm(self.table(ids))[0]).flatten(0, 1)

    batches = [torch.randint(10, (2, 12, 4)).unbind() for _ in range(STEPS)]
    return Script(Tagger(), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1].flatten()), batches)


@case("", SPLIT)
def embeddings_with_a_largest_norm():
    model = nn.Sequential(nn.Embedding(9, 6, max_norm=1.0, scale_grad_by_freq=True), mlp())
    return Script(model, batches=[(torch.randint(9, (ROWS,)), y) for _, y in labelled()])


# State that a pass changes.


class _Pair(nn.Module):
    def __init__(self, moves_in_forward=False):
        super().__init__()
        self.student, self.teacher = mlp(), mlp().requires_grad_(False)
        self.moves_in_forward = moves_in_forward

    @torch.no_grad()
    def follow(self):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data = 0.8 * slow.data + 0.2 * fast.data

    def forward(self, x):
        if self.moves_in_forward:
            self.follow()
        return F.mse_loss(self.student(x), self.teacher(x.flip(1)))


@case("data", SPLIT)
def a_teacher_that_moves_in_forward():
    return Script(_Pair(moves_in_forward=True), lambda model, batch: model(batch[0]))


@case()
def a_counter_in_the_model():
    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.calls = mlp(), 0

        def forward(self, x):
            self.calls += 1
            return self.body(x) * self.calls

    model = Warming()
    return Script(model, after=lambda step, loop: model.calls)


@case("", GRAPHS, largest=lambda old, x: old.maximum(x.amax(0)), moving_variance=lambda old, x: old.lerp(x.var(0), 0.1))
def a_buffer_that_follows_the(update):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()
            self.register_buffer("seen", torch.full((6,), 2.0))

        def forward(self, x):
            self.seen.copy_(update(self.seen, x))
            return self.body(x)

    return Script(Tracking(), batches=[(x * (0.1 + step), y) for step, (x, y) in enumerate(labelled())])


@case(EAGER, GRAPHS)
def a_buffer_that_counts_what_is_rare():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()
            self.register_buffer("large", torch.zeros(()))

        def forward(self, x):
            self.large += (x > 1).sum()
            return self.body(x)

    return Script(Counting(), batches=[(x * (0.1 + step), y) for step, (x, y) in enumerate(labelled())])


@case("data sharded spmd")
def batch_norm_after_a_failed_allocation():
    armed = []

    def loss(model, batch):
        if armed and rank() == 1 and len(batch[0]) < 32:
            armed.clear()
            raise torch.OutOfMemoryError("out of memory")
        return entropy(model, batch)

    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), mlp())
    return Script(model, loss, labelled(32), after=lambda step, loop: step or armed.append(True))


# Batches of any form.


def _either_way(is_loaded, model, loss, items, collate, **more):
    if is_loaded:
        return Script(model, loss, items, collate, **more)
    return Script(model, loss, [collate(items[i : i + ROWS]) for i in range(0, len(items), ROWS)], **more)


@case(whole=False, loaded=True)
def lists_of_labels(is_loaded):
    def loss(model, batch):
        wanted = torch.stack([F.one_hot(torch.tensor(tags), 5).sum(0) for tags in batch[1]])
        return F.binary_cross_entropy_with_logits(model(batch[0]), wanted.double())

    items = [(torch.randn(6), random.Random(i).sample(range(5), 1 + i % 3)) for i in range(ROWS * STEPS)]
    collate = lambda items: (torch.stack([x for x, _ in items]), [tags for _, tags in items])  # noqa: E731
    return _either_way(is_loaded, mlp(outputs=5), loss, items, collate)


@case(whole=False, loaded=True)
def boxes(is_loaded):
    def loss(model, batch):
        guesses = model(batch["images"])
        return torch.cat([(a - b["boxes"]).abs() for a, b in zip(guesses, batch["targets"], strict=True)]).mean()

    def collate(items):
        return {"images": torch.stack([x for x, _ in items]), "targets": [target for _, target in items]}

    items = [(torch.randn(6), {"boxes": torch.rand(2 + (i >= ROWS) * i % 3, 4)}) for i in range(ROWS * STEPS)]
    return _either_way(is_loaded, mlp(outputs=4), loss, items, collate)


def _graphs(is_loaded):
    def collate(items):
        owners = torch.cat([torch.full((len(x),), i) for i, (x, _) in enumerate(items)])
        return {"y": torch.tensor([y for _, y in items]), "nodes": torch.cat([x for x, _ in items]), "owners": owners}

    def loss(model, batch):
        pooled = torch.zeros(len(batch["y"]), 3).index_add(0, batch["owners"], model(batch["nodes"]))
        return F.cross_entropy(pooled, batch["y"])

    items = [(torch.randn(2 + i % 4, 6), i % 3) for i in range(ROWS * STEPS)]
    return _either_way(is_loaded, mlp(), loss, items, collate)


@case()
def graphs_loaded():
    return _graphs(is_loaded=True)


@case(EAGER)
def graphs_whole():
    return _graphs(is_loaded=False)


@case()
def pairs_loaded():
    def loss(model, batch):
        chosen, rejected = model(batch).sum(1).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    items = list(torch.randn(ROWS * STEPS, 2, 6))
    return Script(mlp(), loss, items, lambda items: torch.stack(items, 1).flatten(0, 1))


@case()
def a_collate_that_mixes():
    def collate(items):
        x = torch.stack([x for x, _ in items])
        return 0.7 * x + 0.3 * x.flip(0), torch.tensor([y for _, y in items])

    return Script(mlp(), batches=[(torch.randn(6), i % 3) for i in range(ROWS * STEPS)], collate=collate)


@case(from_the_start=0, from_the_third_batch=2 * ROWS)
def left_padding(first_uneven):
    def collate(items):
        ids = nn.utils.rnn.pad_sequence(items, batch_first=True, padding_side="left")
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    items = [torch.randint(1, 32, (4 + (i >= first_uneven) * (i % 7 == 0) * 5,)) for i in range(ROWS * STEPS)]
    return Script(hf.gpt2(), None, items, collate, tolerance=2e-5)


@case(refused_by=GRAPHS)
def packed_sequences():
    model = hf.llama()
    model.config.use_cache = False
    items = [{"input_ids": torch.randint(32, (3 + i % 4,)).tolist()} for i in range(ROWS * STEPS)]
    return Script(model, None, items, transformers.DataCollatorWithFlattening(), tolerance=2e-5)


def _llava(is_loaded):
    vision = transformers.CLIPVisionConfig(**hf.ENCODER, image_size=4, patch_size=4)
    text = hf.llama().config
    text.use_cache = False
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=19, image_seq_length=1)

    def collate(items):
        ids = torch.stack([ids for ids, _ in items])
        pixels = torch.cat([pixels for _, pixels in items])
        return {"input_ids": ids, "pixel_values": pixels, "labels": ids.masked_fill(ids == 19, -100)}

    # One a sample at first; then as many in all, but not one each; then more.
    counts = [*[1] * ROWS, 2, 2, 2, 1, 1, 0, 0, 0, *[1, 2] * ROWS]
    items = [(torch.randint(19, (6,)).index_fill(0, torch.arange(n), 19), torch.randn(n, 3, 4, 4)) for n in counts]
    model = transformers.LlavaForConditionalGeneration(config)
    return _either_way(is_loaded, model, None, items, collate, tolerance=2e-5)


@case(EAGER, GRAPHS, whole=False, loaded=True)
def several_images_a_sample(is_loaded):
    return _llava(is_loaded)


@case()
def a_tensor_without_rows_in_the_batch():
    batches = [(x, y, torch.rand(3) + 0.5) for x, y in labelled()]
    return Script(mlp(), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], batch[2]), batches)


# Hooks, optimizers, and tensors that the script trains or edits by itself.


@case()
def hooks_that_clip_each_gradient():
    model = mlp()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * (0.05 / gradient.norm()).clamp(max=1))
    return Script(model, batches=_late_ignored())


@case(refused_by="sharded spmd")
def a_hook_after_the_gradient_is_stored():
    model = mlp()
    model[0][0].weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad / p.grad.norm()))
    return Script(model)


@case(refused_by=SPLIT, by_closure=True, by_groups=False)
def an_optimizers_hook_that_clips(by_closure):
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(script.model.parameters() if by_closure else optimizer.param_groups[0]["params"], 0.1)

    script = Script(mlp())
    script.optimizer.register_step_pre_hook(clip)
    return script


@case()
def an_optimizers_hook_that_clamps():
    def clamp(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data.clamp_(-0.3, 0.3)

    script = Script(mlp())
    script.optimizer.register_step_post_hook(clamp)
    return script


@case(refused_by=GRAPHS)
def products_into_one_buffer():
    """As a fused head goes through its vocabulary."""

    class Scaled(nn.Linear):
        def forward(self, x):
            tile, total = x.new_empty(len(x), 3), x.new_zeros(len(x), 1)
            for rows in self.weight.detach().split(3):
                total += torch.mm(x.detach(), rows.T, out=tile).square().sum(1, keepdim=True)
            return super().forward(x) / (1 + total)

    return Script(nn.Sequential(Scaled(6, 6), nn.Linear(6, 3)), batches=labelled(16))


@case(refused_by=GRAPHS)
def an_optimizers_hook_that_reads_a_count():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(6, 6)
            self.register_buffer("favour", torch.zeros(6))
            self.register_buffer("load", torch.zeros(6))

        def forward(self, x):
            scores = self.gate(x).sigmoid()
            chosen = ((scores + self.favour).argmax(1, keepdim=True) == torch.arange(6)).double()
            self.load += chosen.sum(0)
            return x + chosen * scores

    def balance(*_):
        for block in script.model[:2]:
            block.favour += 0.05 * (block.load.mean() - block.load).sign()
            block.load.zero_()

    script = Script(nn.Sequential(Routed(), Routed(), nn.Linear(6, 3)), batches=labelled(16))
    script.optimizer.register_step_pre_hook(balance)
    return script


class _Mixed(torch.optim.Optimizer):
    """Plain SGD, but for the matrices that `applies` to, whose gradients it normalises."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                applies = p.dim() == 2 and p.numel() > group.get("from_size", math.inf)
                p.sub_(p.grad / p.grad.norm() if applies else p.grad, alpha=group["lr"])


@case(refused_by="sharded", any_matrix=0, large_matrices=100)
def a_second_group_that_normalises(size):
    model = mlp()
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (1, 2)]
    return Script(model, optimizer=_Mixed([groups[0], groups[1] | {"from_size": size}]))


def _with_centres(first_step=0):
    centres = nn.Parameter(torch.randn(3, 4))

    def loss(model, batch):
        features = model(batch[0])
        if batch[2] < first_step:
            return F.cross_entropy(features, batch[1])
        return F.cross_entropy(8 * F.normalize(features) @ F.normalize(centres).T, batch[1])

    batches = [(*batch, step) for step, batch in enumerate(_late_ignored())]
    return Script(mlp(outputs=4), loss, batches, outside=(centres,)), centres


@case(refused_by=GRAPHS, from_the_start=0, from_the_third_step=2)
def a_criterion_with_its_own_optimizer(first_step):
    script, centres = _with_centres(first_step)
    second = torch.optim.SGD([centres], lr=0.5)
    script.after = lambda step, loop: second.step() or (step % 2 and second.zero_grad())
    return script


@case(refused_by=SPLIT)
def a_criterion_in_the_trainers_optimizer():
    script, centres = _with_centres()
    script.optimizer.add_param_group({"params": [centres], "lr": 0.5})
    return script


@case(refused_by=SPLIT)
def a_teacher_that_the_loop_assigns():
    model = _Pair()
    return Script(model, lambda model, batch: model(batch[0]), after=lambda step, loop: model.follow())


@case(refused_by=SPLIT)
def pruning_masks():
    model = mlp()
    masks = {parameter: torch.rand_like(parameter) < 0.7 for parameter in model.parameters()}

    @torch.no_grad()
    def prune(step, loop):
        for parameter, mask in masks.items():
            parameter.mul_(mask)

    return Script(model, after=prune)


# Evaluation and prediction.


def _seeded(call):
    held_out = labelled(steps=1)[0]

    def after(step, loop):
        torch.manual_seed(7)
        numpy.random.seed(7)
        return [call(loop, held_out), call(loop, held_out), torch.rand(()).item()]

    return after


@case("", torch=torch.randn, numpy=lambda shape: torch.from_numpy(numpy.random.randn(*shape)))
def a_seeded_validation_loss(noise):
    def loss(model, batch):
        return entropy(model, batch if model.training else (batch[0] + noise(batch[0].shape), batch[1]))

    return Script(mlp(), loss, after=_seeded(lambda loop, batch: loop.evaluate(batch)))


def _denoised(model, batch, generator=None):
    x = torch.randn(batch[0].shape, generator=generator)
    for _ in range(8):
        x = x - model(x).repeat(1, 2)
    return x


def _counted_after_a_loop(model, batch):
    return sum(model(batch[0] * step) for step in range(8)).gt(0).sum()


@case(
    "",
    noise=_denoised,
    a_generator=lambda model, batch: _denoised(model, batch, torch.Generator().manual_seed(3)),
    a_count=lambda model, batch: (model(batch[0]).argmax(1) == batch[1]).sum(),
    a_length=lambda model, batch: {"rows": len(model(batch[0]))},
    a_count_after_a_loop=_counted_after_a_loop,
    similarities=lambda model, batch: model(batch[0]) @ model(batch[0]).T,
    a_mean_row=lambda model, batch: model(batch[0]).mean(0),
)
def a_prediction_of(call):
    return Script(mlp(), after=_seeded(lambda loop, batch: loop.predict(batch, call)))
