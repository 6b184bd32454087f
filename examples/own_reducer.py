"""A compressor of your own. Run it with `oddfleet run --ranks 2 examples/own_reducer.py`.

It sends only the rows of each gradient that are largest over all ranks. oddfleet adds the error feedback.
"""

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet


class TopRows(oddfleet.Reducer):
    def __init__(self, rows=8):
        self.rows = rows

    def compresses(self, rows, columns):
        return rows > self.rows

    async def reduce(self, matrices, step):
        # One message agrees on the rows of all matrices, and a second sums them.
        energies = await step.sum([matrix.square().sum(1) for matrix in matrices.values()])
        chosen = [energy.topk(self.rows).indices for energy in energies]
        own = [matrix[rows] for matrix, rows in zip(matrices.values(), chosen, strict=True)]
        means = await step.mean(own)

        reduced = {}
        for (name, matrix), rows, mean, sent in zip(matrices.items(), chosen, means, own, strict=True):
            empty = torch.zeros_like(matrix)
            reduced[name] = empty.index_copy(0, rows, mean), empty.index_copy(0, rows, sent)

            # The state goes into checkpoints, and the diagnostics into each step's result.
            seen = step.state.setdefault(name, matrix.new_zeros(len(matrix)))
            seen[rows] = 1
            step.diagnostics[f"rows_ever_sent/{name}"] = seen.mean()
        return reduced


def loss(model, batch):
    return F.mse_loss(model(batch), batch[:, :4].sin())


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

with oddfleet.Trainer(model, optimizer, loss, sync=TopRows()) as trainer:
    for _ in range(100):
        result = trainer.step(torch.randn(64, 32))
        if trainer.is_main and trainer.steps % 20 == 0:
            error, seen = result.diagnostics["compression_error"], result.diagnostics["rows_ever_sent/0.weight"]
            print(f"step {trainer.steps}: loss {result.loss:.3f}, error {error:.2f}, {seen:.0%} of rows sent so far")
