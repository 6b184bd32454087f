import pytest
import torch
import torch.nn.functional as F

from oddfleet.config.errors import Error
from oddfleet.nn import Routing
from oddfleet.recipes.tasks.text import IGNORED
from tests.recipes.tasks.running import batch_of, load


def test_the_balance_loss_is_in_the_gradient_and_not_in_the_value(text_file):
    task = load("moe", text_file, length=8, experts=3)
    model, batch = task.model.double(), batch_of(task, task.train, range(4))
    with Routing(model) as routing:
        entropy = F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["targets"].flatten())
    router = model.blocks[0].moe.router.weight
    loss = task.loss(model, batch)
    torch.testing.assert_close(loss.mean, entropy)
    torch.testing.assert_close(*(torch.autograd.grad(each, router) for each in (loss.mean, entropy + routing.loss)))


def test_padding_goes_to_no_expert(chat_file):
    task = load("moe", chat_file, length=32, experts=3)
    model, batch = task.model.double(), batch_of(task, task.held_out)
    padded = {"ids": F.pad(batch["ids"], (0, 5)), "targets": F.pad(batch["targets"], (0, 5), value=IGNORED)}
    torch.testing.assert_close(task.loss(model, padded).metrics, task.loss(model, batch).metrics)


def test_a_model_with_no_experts_refuses_their_options(text_file):
    with pytest.raises(Error, match="--capacity does not apply to gpt"):
        load("gpt", text_file, capacity=1.0)
