"""What is refused, and what scripts do around the trainer."""

import contextlib
import functools
import io
import json
import re

import pytest
import torch

from tests.hf.test_scripts import assert_same, on_a_fleet
from tests.ranks import distributed, on_ranks, rank


@distributed(2)
def test_what_contradicts_oddfleet_is_refused_before_any_update(tmp_path):
    import transformers

    import oddfleet.hf
    from tests.hf import scripts

    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(self.compute_loss(model, inputs))

    class OwnTerm(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            model(**inputs).logits.square().mean().backward()
            return super().training_step(model, inputs, num_items_in_batch)

    class OwnLoop(transformers.Trainer):
        def _inner_training_loop(self, *_, **__): ...

    class OwnSampler(transformers.Trainer):
        def _get_train_sampler(self, dataset):
            return torch.utils.data.DistributedSampler(dataset, 2, rank())

    def refused(words, use=None, **changes):
        with pytest.raises(oddfleet.Error, match=words), scripts.quietly():
            scripts.classification(use or on_a_fleet({}), tmp_path, **changes).train()

    def editing(edit):
        def make(kind, model, args, **rest):
            edit(model, args)
            return oddfleet.hf.wrap(kind)(model, args, **rest)

        return lambda kind: functools.partial(make, kind)

    refused("OwnStep calls backward itself", kind=OwnStep)
    refused("OwnTerm calls backward itself", kind=OwnTerm)
    refused("OwnLoop replaces _inner_training_loop", kind=OwnLoop)
    refused("Remove the DistributedSampler", kind=OwnSampler)
    refused("Remove auto_find_batch_size", auto_find_batch_size=True)
    refused("Remove deepspeed", editing(lambda _, args: setattr(args, "deepspeed", "config.json")))
    refused("Remove fsdp", editing(lambda _, args: setattr(args, "fsdp", True)))
    refused("Remove device_map", editing(lambda model, _: setattr(model, "hf_device_map", {"a": 0, "b": 1})))
    refused("own max_grad_norm", on_a_fleet({"clip_norm": 1}))
    refused("no setting 'layuot'", on_a_fleet({"layuot": "data"}))
    refused(re.escape("Use oddfleet.hf.wrap(Trainer)"), lambda kind: kind)
    with pytest.raises(oddfleet.Error, match="takes a subclass"):
        oddfleet.hf.wrap(object)
    with pytest.raises(oddfleet.Error, match="no whole checkpoint"), scripts.quietly():
        scripts.classification(on_a_fleet({}), tmp_path).train(resume_from_checkpoint=True)

    del transformers.Trainer._clip_grad_norm
    with pytest.raises(oddfleet.Error, match="changed or lacks _clip_grad_norm"):
        oddfleet.hf.process.run_as_one_process.__wrapped__()


def around_training(options, folder):
    import transformers

    from tests.hf import scripts

    if options is not None:
        import oddfleet.hf  # noqa: F401
    stopping = transformers.EarlyStoppingCallback(1, early_stopping_threshold=9)
    changes = scripts.BEST | {"num_train_epochs": 9, "lr_scheduler_type": "reduce_lr_on_plateau", "warmup_steps": 0}
    torch.manual_seed(0)
    with scripts.quietly():
        use = (lambda kind: kind) if options is None else on_a_fleet(options)
        trainer = scripts.classification(use, folder, callbacks=[stopping], **changes)
        before = trainer.evaluate()["eval_loss"]
        steps = trainer.train().global_step
        predictions = trainer.predict(trainer.eval_dataset).predictions
        trainer.save_model(folder / "model")
    saved = rank() == 0 and type(trainer.model).from_pretrained(folder / "model").state_dict()
    return [before, steps, predictions, trainer.model.state_dict()], saved


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["data", "sharded", "data:ranks=1"])
def test_early_stopping_predicting_and_saving_keep_their_meaning(tmp_path, layout):
    ((expected, expected_file),) = on_ranks(1, around_training, None, tmp_path / "alone")
    assert expected[1] == 8
    shares = None if "ranks" in layout else (2, 1)  # Measured ones may leave a rank without rows.
    options = {"layout": layout, "shares": shares, "run_dir": tmp_path / "run"}
    results = on_ranks(2, around_training, options, tmp_path / "fleet")
    assert_same([result for result, _ in results], [expected] * 2)
    assert_same(results[0][1], expected_file)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert "eval_accuracy" in last
    assert min(last["rows"]) > 0


def lossy(sync, folder):
    import oddfleet.hf  # noqa: F401
    from tests.hf import scripts

    use = on_a_fleet({"layout": "data", "sync": sync, "shares": (1, 1)})
    return [
        scripts.outcome(name, use, folder / name)[0] for name in ("sft with lora, in small batches", "the best model")
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("sync", ["powersgd", "diloco:every=2,fragments=1,delay=0"])
def test_under_a_lossy_sync_all_ranks_end_with_one_model(tmp_path, sync):
    for first, second in zip(*on_ranks(2, lossy, sync, tmp_path), strict=True):
        assert_same(first["weights"], second["weights"])


@distributed(2)
def test_the_main_rank_shows_the_plan_once(tmp_path):
    from tests.hf import scripts

    shown = io.StringIO()
    with scripts.quietly(), contextlib.redirect_stderr(shown):
        scripts.classification(on_a_fleet({"layout": "data"}), tmp_path).train()
    assert shown.getvalue().count("Layout data") == (rank() == 0)
