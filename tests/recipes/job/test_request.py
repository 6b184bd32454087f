import pytest

from oddfleet.config.errors import Error
from oddfleet.recipes.job.request import JobRequest, check_request, settle


def test_flags_override_the_file_which_overrides_the_stored_run(tmp_path):
    (tmp_path / "run.toml").write_text("lr = 0.2\nkeep = 2\nepochs = 2")
    request = JobRequest(flags={"lr": 0.3, "steps": 5}, config_file=tmp_path / "run.toml")
    config = settle(request, {"lr": 0.1, "keep": 1, "warmup": 7, "epochs": 1}, 1, is_main=True)
    assert (config.lr, config.keep, config.warmup, config.steps, config.epochs) == (0.3, 2, 7, 5, None)


@pytest.mark.parametrize("flags", [{"model": "lstm"}, {"seed": 1}, {"batch_size": 9}, {"lora": 2}, {"ema": "0.9"}])
def test_a_change_that_makes_another_run_is_refused(flags):
    with pytest.raises(Error, match=f"--{next(iter(flags)).replace('_', '-')}.*another run"):
        settle(JobRequest(flags=flags), {"batch_size": 8}, 1, is_main=True)


def test_stored_shares_hold_only_for_as_many_ranks():
    assert settle(JobRequest(), {"shares": (3, 1)}, 2, is_main=True).shares == (3, 1)
    assert settle(JobRequest(), {"shares": (3, 1)}, 1, is_main=True).shares == ()


def test_stored_budgets_hold_only_for_as_many_ranks_unless_they_are_one_for_all():
    assert settle(JobRequest(), {"memory": "3GB,1GB"}, 2, is_main=True).memory == "3GB,1GB"
    assert settle(JobRequest(), {"memory": "3GB,1GB"}, 3, is_main=True).memory is None
    assert settle(JobRequest(), {"memory": "3GB"}, 3, is_main=True).memory == "3GB"


def test_paths_are_stored_so_that_any_working_folder_will_do(text_file, monkeypatch):
    monkeypatch.chdir(text_file.parent)
    (text_file.parent / "gpt").mkdir()
    config = settle(JobRequest(flags={"data": text_file.name, "model": "gpt"}), {}, 1, is_main=True)
    assert (config.data, config.model) == (str(text_file), "gpt")


@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl", "checkpoints", "model"])
def test_a_folder_with_anything_that_a_run_writes_is_refused(tmp_path, name):
    (tmp_path / "log.txt").touch()
    check_request(JobRequest(out=tmp_path), 1)
    (tmp_path / name).touch()
    with pytest.raises(Error, match=f"already holds.*{name}"):
        check_request(JobRequest(out=tmp_path), 1)
