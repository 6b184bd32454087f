"""Calls that between them meet every rule. Each is a function of weights, with their shapes."""

import torch
import torch.nn.functional as F

IDS = torch.tensor([[0, 5, 2, 7], [2, 2, 6, 1], [3, 0, 4, 7], [7, 1, 1, 5]])
LABELS = torch.tensor([3, -100, 0, 5])
CLASS_WEIGHTS = torch.linspace(0.5, 2, 6, dtype=torch.float64)
X, IMAGES, HEADS = (4, 6, 4), (4, 4, 4, 4), (4, 4, 3, 2)


def batch_norm(training, tracked=True):
    def run(x, weight, bias, *statistics):
        mean, variance = statistics if tracked else (None, None)
        return F.batch_norm(x, mean, variance, weight, bias, training)

    run.buffers = [(4,), (4,)]
    return run, IMAGES, (4,), (4,)


def recurrent(kind, gates, batch_first):
    def run(x, state, *weights):
        hidden = (state, state.cos()) if gates == 4 else state
        return kind(x, hidden, weights, True, 1, 0.0, True, False, batch_first)

    return run, (4, 4, 3), (1, 4, 2), (2 * gates, 3), (2 * gates, 2), (2 * gates,), (2 * gates,)


def unary(*functions):
    return lambda x: [function(x) for function in functions], (4, 2)


CASES = {
    "broadcast arithmetic": (lambda x, y, z: ((x + y) * z - y) / (z.abs() + 1), (4, 2, 4), (2, 1), (4,)),
    "scalars": (lambda x: 2 - (x + 1) * 3 / 4 + (-x).pow(2), (4, 2)),
    "activations": unary(F.gelu, F.silu, F.relu, F.relu6, F.elu, F.softplus, F.logsigmoid, F.leaky_relu, torch.tanh),
    "more activations": unary(F.hardswish, F.hardsigmoid, F.mish, F.selu, F.celu, torch.sin, torch.cos, torch.square),
    "copies": unary(torch.clone, torch.Tensor.float, torch.zeros_like, lambda x: x.T.contiguous() * x.T.detach()),
    "masks": (lambda x, y: torch.where((x >= y) & (x <= 1), x, y).masked_fill(y > 0, 2).clamp(-1, 1), (4, 2), (2,)),
    "in place": (lambda x, y: (x * 2).add_(y).relu_().add(1).rsqrt(), (4, 2), (2,)),
    "broadcast_tensors": (lambda x, y: torch.broadcast_tensors(x, y), (4, 1), (1, 2)),
    "dropout of all": (lambda x: [x.cos(), F.dropout(x, 1.0), F.dropout2d(x, 1.0)], IMAGES),
    "softmax": (lambda x: [x.softmax(1), x.log_softmax(-1), x.logsumexp(0), x.cumsum(1), F.glu(x, 1)], X),
    "order": (lambda x: [x.topk(2, 1), x.sort(-1), x.max(1), x.amin((0, 2)), x.argmax(0), torch.min(x, x.cos())], X),
    "spread": (lambda x: [x.var(1), x.std(-1, keepdim=True), torch.linalg.vector_norm(x, dim=1), x.prod(2)], X),
    "sums": (lambda x: [x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.mean(), (x > 0).sum(0)], X),
    "gather": (lambda x: [x.gather(1, IDS), x.index_select(1, IDS[0]), x[:, IDS[0]], x.T[IDS]], (4, 8)),
    "reorder": (lambda x: [x.flip(1), x.roll(1, 0), x.tril(), F.pad(x, (1, 2, 0, 0)), x.repeat_interleave(2, 1)], X),
    "one_hot": (lambda x: [x, F.one_hot(x.argmax(1), 6)], X),
    "views": (lambda x: [x.view(24, 4), x.reshape(6, 4, 4), x.flatten(1), x.unflatten(1, (2, 3))], X),
    "squeezes": (lambda x: [x.unsqueeze(1).squeeze(), x.view(-1)], (4, 1, 2)),
    "permutations": (lambda x: [x.transpose(0, 2), x.permute(1, 2, 0), x.mT, x.movedim(0, 1), x[0].t(), x[1].T], X),
    "expansions": (lambda x: [x.expand(2, 4, 4, -1), x.repeat(2, 1, 3, 2)], (4, 1, 2)),
    "parts": (lambda x: [x[:, 1:], x[:, :], x[:, 2], x.narrow(2, 1, 2), x.unbind(2)], X),
    "chunks": (lambda x: [x.chunk(3, -1), x.split(4, 1), x.split([5, 7], 1), x.split(6, 1)], (4, 12)),
    "joins": (lambda x, y: [torch.cat([x, y], 1), torch.cat([x, y[:1]]), torch.stack([x, y, x], -1)], (4, 4), (4, 4)),
    "linear": (F.linear, (4, 2, 4), (6, 4), (6,)),
    "linear without bias": (F.linear, (4, 4), (6, 4)),
    "addmm": (lambda b, x, w: [torch.addmm(b, x, w), torch.addmm(b[:1], x, w, beta=2, alpha=3)], (6,), (4, 4), (4, 6)),
    "matmul": (lambda x, y, v: [x @ y, x @ v, v @ y, x @ y[0]], (4, 1, 2, 4), (2, 4, 4), (4,)),
    "mm": (lambda x, w: [torch.mm(x, x), x @ w, torch.mm(x, w)], (4, 4), (4, 2)),
    "bmm": (lambda b, x, y: [torch.bmm(x, y), torch.baddbmm(b, x, y)], (1, 2), (4, 2, 4), (4, 4, 2)),
    "einsum": (lambda x, y: [torch.einsum("bij,kj->bk", x, y), torch.einsum("...j,kj->k...", x, y)], X, (2, 4)),
    "conv1d": (F.conv1d, (4, 4, 5), (6, 4, 2), (6,)),
    "conv2d": (
        lambda x, w, b: [F.conv2d(x, w, b, 2, 1), F.conv2d(x[0], w, None, padding="same")],
        IMAGES,
        (4, 4, 3, 3),
        (4,),
    ),
    "grouped conv2d": (lambda x, w, b: F.conv2d(x, w, b, groups=4), IMAGES, (8, 1, 2, 2), (8,)),
    "transposed conv2d": (F.conv_transpose2d, IMAGES, (4, 2, 2, 2), (2,)),
    "attention": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), HEADS, HEADS, HEADS),
    "attention with a bias": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS, (4, 1, 3, 3)),
    "grouped queries": (
        lambda q, k, bias: F.scaled_dot_product_attention(q, k, k.cos(), bias, enable_gqa=True),
        (2, 16, 3, 2),
        (2, 4, 3, 2),
        (16, 3, 3),
    ),
    "embedding": (lambda table: [F.embedding(IDS, table), F.embedding(IDS, table, padding_idx=7)], (8, 4)),
    "norms": (
        lambda x, w, b: [F.layer_norm(x, (4,), w, b), F.rms_norm(x, (4,), w), F.layer_norm(x, (6, 4))],
        X,
        (4,),
        (4,),
    ),
    "by rows": (
        lambda x, w: [F.group_norm(x, 2, w, w), F.prelu(x, w), F.pixel_shuffle(x, 2), F.unfold(x, 2)],
        IMAGES,
        (4,),
    ),
    "pools": (
        lambda x: [F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1), F.max_pool1d(x[0], 2)],
        IMAGES,
    ),
    "upsampling": (lambda x: [F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 3), mode="bilinear")], IMAGES),
    "batch norm": batch_norm(training=True),
    "batch norm in eval mode": batch_norm(training=False),
    "batch norm that keeps no statistics": batch_norm(training=True, tracked=False),
    "lstm": recurrent(torch.lstm, 4, batch_first=True),
    "gru": recurrent(torch.gru, 3, batch_first=False),
    "distances": (
        lambda x, y: [
            F.mse_loss(x, y),
            F.l1_loss(x, y, reduction="sum"),
            F.smooth_l1_loss(x, y, reduction="none"),
            F.binary_cross_entropy_with_logits(x, y.detach().sigmoid(), pos_weight=CLASS_WEIGHTS[:2]),
        ],
        (4, 2),
        (4, 2),
    ),
    "cross-entropy": (lambda x: [F.cross_entropy(x, LABELS, reduction=how) for how in ("mean", "sum", "none")], (4, 6)),
    "cross-entropy over time": (lambda x: [F.cross_entropy(x, IDS % 6, reduction=how) for how in ("mean", "none")], X),
    "weighted cross-entropy": (
        lambda x: [
            F.cross_entropy(x, LABELS, CLASS_WEIGHTS, label_smoothing=0.1),
            F.cross_entropy(x, x.cos().softmax(1)),
            F.nll_loss(x, LABELS),
        ],
        (4, 6),
    ),
}
