"""What the tests do with a task, in plain PyTorch."""

import torch

from oddfleet.recipes.tasks.load import load_task
from oddfleet.recipes.tasks.options import TaskOptions


def load(model="gpt", data=None, **options):
    torch.manual_seed(0)
    return load_task(TaskOptions(model=str(model), data=data and str(data), **options))


def batch_of(task, rows, indices=None):
    return task.collate([rows[index] for index in indices or range(len(rows))])


def mean_loss(task, batch):
    return task.loss(task.model, batch).mean if task.loss else task.model(**batch).loss


def losses_while_training(task, steps):
    optimizer = torch.optim.AdamW(task.model.parameters(), task.learning_rate)
    batch, losses = batch_of(task, task.train, range(task.batch_size)), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = mean_loss(task, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def sample(task):
    return task.sample(lambda batch, call: call(task.model.eval(), batch))
