import json
import math
import pickle

import pytest
import torch

from oddfleet.config.errors import Error
from tests.recipes.tasks.running import batch_of, load, losses_while_training, sample


def predicted(task, rows):
    targets = batch_of(task, rows)["targets"]
    return bytes(targets[targets != -100].tolist())


@pytest.mark.parametrize("model", ["gpt", "lstm"])
def test_the_default_text_is_learned(model):
    losses = losses_while_training(load(model, length=16, batch_size=4), steps=10)
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("length", [2, 7, 64])
def test_each_token_is_predicted_once_and_none_in_both_splits(text_file, length):
    task = load(data=text_file, length=length)
    text = text_file.read_bytes()
    cut = len(text) - len(text) // 20
    assert predicted(task, task.train) == text[1:cut]
    assert predicted(task, task.held_out) == text[cut + 1 :]


def test_held_out_text_can_be_another_file_with_unknown_words(text_file, tmp_path):
    (tmp_path / "other.txt").write_text("the strange text\n")
    task = load(data=text_file, eval_data=str(tmp_path / "other.txt"), tokens="words")
    task.save_assets(tmp_path)
    words = json.loads((tmp_path / "words.json").read_text())["words"]
    assert [words[index] for index in task.held_out[0][0]] == ["the", "<unk>", "text", "<eos>"]
    assert task.unit == "words"


def test_padding_does_not_change_the_loss(text_file):
    task = load(data=text_file)
    task.model.double()
    together = task.loss(task.model, batch_of(task, task.held_out))
    apart = [task.loss(task.model, task.collate([row])) for row in task.held_out]
    assert len({int(part.count) for part in apart}) == 2
    torch.testing.assert_close(together.mean * together.count, sum(part.mean * part.count for part in apart))


def test_carried_state_gives_the_loss_of_the_unbroken_streams(text_file):
    task = load("lstm", text_file, length=8, batch_size=3)
    task.model.double().eval()
    first, second = batch_of(task, task.train, range(3)), batch_of(task, task.train, range(3, 6))
    assert task.carries_state
    assert len(task.train) % 3 == 0
    assert torch.equal(first["targets"][:, -1], second["ids"][:, 0])
    one = task.loss(task.model, (first, None))
    two = task.loss(task.model, (second, one.carry))
    unbroken = task.loss(task.model, {key: torch.cat([first[key], second[key]], dim=1) for key in first})
    torch.testing.assert_close((one.mean + two.mean) / 2, unbroken.mean)
    assert [(len(part), part.requires_grad) for part in two.carry] == [(3, False)] * 2


@pytest.mark.parametrize("length", [2, 5, 23, 200])
def test_only_replies_are_labelled_and_every_row_has_a_label(chat_file, length):
    task = load(data=chat_file, length=length, overflow="split")
    assert predicted(task, task.train) == b"a reply\nof line 1\n" * 2
    assert predicted(task, task.held_out) == b"a reply\nof line 1\n"
    assert (batch_of(task, task.train)["targets"] != -100).any(1).all()


def test_a_sample_continues_the_held_out_text_and_leaves_the_generator_alone(chat_file):
    task = load(data=chat_file)
    state = torch.get_rng_state()
    text = sample(task)
    assert text.startswith("user:\nthe question\nassistant:\n")
    assert len(text) > 100
    assert "".join(text.split()).isprintable()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("model", ["gpt", "lstm"])
def test_rows_go_to_a_worker_without_the_corpus(model):
    task = load(model)
    task.train[0]
    pickled = pickle.dumps((task.train, task.collate))
    rows, collate = pickle.loads(pickled)
    assert len(pickled) < 2000
    assert torch.equal(collate([rows[5]])["ids"], task.collate([task.train[5]])["ids"])


def test_perplexity_follows_from_any_loss(text_file):
    figures = load(data=text_file).figures
    assert figures(math.log(20)) == {"perplexity": pytest.approx(20)}
    assert figures(1e6) == {"perplexity": math.inf}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 5000}, "too short.*smaller --length"),
        ({"model": "lstm", "batch_size": 500}, "too short for 500 streams"),
        ({"length": 0}, "--length must be at least 2"),
        ({"tokens": ""}, "--tokens is empty"),
        ({"lora": 4}, "--lora does not apply to gpt"),
        ({"image_size": 32}, "--image-size does not apply to gpt"),
        ({"model": "./gtp"}, "no folder ./gtp.*preset: gpt, "),
    ],
)
def test_choices_that_cannot_work_are_refused(text_file, options, message):
    with pytest.raises(Error, match=message):
        load(data=text_file, **options)
