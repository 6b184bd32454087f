"""`evaluate`, `predict`, `state_dict` and the average."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oddfleet
from tests import hf_models as hf
from tests import toy
from tests.ranks import distributed, rank


@distributed(4)
def test_evaluation_counts_every_row_once_in_eval_mode():
    def loss(model, batch):
        return oddfleet.Loss(toy.loss(model, batch), metrics={"first": batch[0][:, 0].mean()})

    net = toy.model(nn.BatchNorm1d(8), nn.Dropout(0.5))
    net[0].eval()
    trainer, data = toy.trainer(net, loss, shares=(3, 0, 1, 2), microbatch_size=4), toy.dataset(103)
    results = [
        trainer.evaluate(trainer.batches(data, 17, epochs=2, drop_last=True)),
        trainer.evaluate(torch.utils.data.DataLoader(data, 17)),
    ]
    assert [module.training for module in net] == [False, True, True, True, True]
    for result in results:
        assert result.loss == pytest.approx(toy.loss(net.eval(), data[:]).item(), abs=1e-12)
        assert result.metrics == pytest.approx({"first": data[:][0][:, 0].mean().item()}, abs=1e-12)


@distributed(3)
def test_evaluation_serves_all_rows_before_any_step():
    def loss(model, batch):
        return oddfleet.all_rows(model(batch[0])).var()

    result = toy.trainer(loss=loss, shares=(1, 0, 2)).evaluate([toy.batch()])
    assert result.loss == pytest.approx(loss(toy.model(), toy.batch()).item(), abs=1e-12)


@distributed(2)
def test_evaluation_refuses_unequal_numbers_of_batches_and_none_and_a_bare_batch():
    trainer = toy.trainer()
    for batches, message in [
        ([toy.batch()] * (1 + rank()), "reached the end of the batches"),
        ([toy.batch(rank())], "another batch"),
        (iter([]), "no batches"),
        ({"x": torch.ones(2)}, r"pass \[batch\]"),
    ]:
        with pytest.raises(oddfleet.Error, match=message):
            trainer.evaluate(batches)


@distributed(3)
def test_predictions_come_back_whole_and_in_order():
    def call(model, batch):
        return {"y": model(batch[0]), "text": [f"{x:.3f}" for x in batch[0][:, 0]], "loss": toy.loss(model, batch)}

    net = toy.model(nn.Dropout(0.5))
    trainer = toy.trainer(net, shares=(0, 3, 1), microbatch_size=1500)
    for batch in (toy.batch(rows=1), toy.batch(rows=5000)):
        got, plain = trainer.predict(batch, call), trainer.predict(batch[0])
        expected = call(net.eval(), batch)
        assert got.pop("text") == expected.pop("text")
        toy.assert_close([got, plain], [expected, expected["y"]])
        net.train()


@distributed(3)
def test_generation_may_end_at_another_length_on_each_rank():
    def generate(model, batch):
        def ends(ids, _):
            return ids.shape[1] >= ids[:, 0]

        return model.generate(**batch, max_new_tokens=20, do_sample=False, stopping_criteria=[ends])

    net = hf.gpt2().double()
    net.generation_config.pad_token_id = 7
    batch = {"input_ids": torch.tensor([[4, 9], [5, 9], [12, 9], [3, 9]]), "attention_mask": torch.ones(4, 2).long()}
    tokens = toy.trainer(net, None, shares=(2, 1, 1)).predict(batch, generate)
    assert tokens.shape == (4, 12)
    assert torch.equal(tokens, generate(net.eval(), batch))


@distributed(2)
def test_a_models_own_output_keeps_its_type_and_drops_a_cache_of_some_rows():
    net = hf.gpt2().double()
    output = toy.trainer(net, None).predict({"input_ids": hf.text(0)["input_ids"]})
    toy.assert_close(output.logits, net(hf.text(0)["input_ids"]).logits)
    assert output.past_key_values is None


@distributed(2)
def test_a_state_dict_is_a_copy_on_the_main_rank_and_loads_from_there():
    net = hf.gpt2()
    trainer = toy.trainer(net, None)
    before, state = toy.snapshot(net), trainer.state_dict()
    assert list(state) == ([] if rank() else list(before))
    trainer.step(hf.text(0))
    after = toy.snapshot(net)
    with pytest.raises(oddfleet.Error, match="is of another model: it lacks"):
        trainer.load_state_dict({"weight": torch.ones(1)})
    toy.assert_close(net.state_dict(), after, 0)
    trainer.load_state_dict(state)
    toy.assert_close(net.state_dict(), before, 0)


@pytest.mark.parametrize(
    ("ema", "weights"), [(0.75, [81, 27, 36, 48, 64]), ("mean:restart=3", [0, 0, 0, 1, 1]), ("mean", [1] * 5)]
)
@distributed(2)
def test_the_average_covers_weights_and_buffers_and_leaves_training_alone(ema, weights):
    net, reference, averaged = (toy.model(nn.BatchNorm1d(8)) for _ in range(3))
    trainer, states = toy.trainer(net, ema=ema), []
    for step in range(5):
        trainer.step(toy.batch(step))
        states.append(toy.snapshot(net))
        result = trainer.evaluate([toy.batch()], weights="ema")
    expected = {
        key: sum(w * state[key] for w, state in zip(weights, states, strict=True)) / sum(weights) for key in states[0]
    }
    expected["1.num_batches_tracked"] = torch.tensor(5)
    toy.assert_close(trainer.state_dict(weights="ema"), {} if rank() else expected)
    averaged.load_state_dict(expected)
    assert result.loss == pytest.approx(F.mse_loss(averaged.eval()(toy.batch()[0]), toy.batch()[1]).item(), abs=1e-12)
    toy.plain(reference, map(toy.batch, range(5)))
    toy.assert_close(net.state_dict(), reference.state_dict())
