import dataclasses
import math
import tomllib

import pytest

from oddfleet.config.errors import Error
from oddfleet.config.options import Data
from oddfleet.engine.planning import Planner
from oddfleet.recipes.job import loop, run
from oddfleet.recipes.job.folder import folder_of
from oddfleet.recipes.tasks.load import load_task
from tests.ranks import distributed, rank
from tests.recipes.job.running import job, lines, losses, terminate


@distributed(2)
def test_runs_get_the_same_measured_shares_and_one_that_diverges_ends_no_other(tmp_path, text_file):
    def spoilt_on_one_rank(options):
        task = load_task(options)

        def loss(model, batch):
            result = task.loss(model, batch)
            return result._replace(mean=result.mean * math.nan)

        return dataclasses.replace(task, loss=loss) if options.sync == ("gossip",) and rank() == 1 else task

    run.load_task, loop.MOST_SKIPS = spoilt_on_one_rank, 2
    out = tmp_path / "all"
    result = job(out, text_file, steps=3, layout="data", sync=["exact", "half"])
    assert tuple(tomllib.loads((out / "config.toml").read_text())["shares"]) == result.shares
    assert len({tuple(line["rows"]) for each in result.runs for line in lines(each.folder / "metrics.jsonl")}) == 1
    assert result.runs[1].bytes_sent == pytest.approx(result.runs[0].bytes_sent / 2, rel=0.1)

    result = job(tmp_path / "spoilt", text_file, steps=3, layout="data", shares="1,1", sync=["gossip", "exact"])
    assert [each.status for each in result.runs] == ["diverged", "finished"]
    assert str(result).splitlines()[1].split() == ["gossip", "diverged"]


@pytest.mark.filterwarnings("ignore:The sync")
def test_a_stopped_comparison_resumes_and_takes_another_sync(tmp_path, text_file):
    out, flags = tmp_path / "all", {"steps": 3, "sync": ["exact", "sign"]}
    stopped = job(out, text_file, at={2: terminate}, **flags)
    assert (stopped.stopped_by, [each.status for each in stopped.runs]) == ("SIGTERM", ["unfinished"] * 2)
    with pytest.raises(Error, match="holds a comparison"):
        job(out, resume=True, sync="sign")
    with pytest.raises(Error, match="holds a single run"):
        job(out / "exact", resume=True, **flags)
    resumed = job(out, resume=True, sync=["half", "exact"])
    assert (resumed.stopped_by, [each.status for each in resumed.runs]) == (None, ["finished"] * 2)
    assert losses(out / "exact") == losses(job(tmp_path / "alone", text_file, steps=3).folder)


@pytest.mark.parametrize("bad", ["nowhere.Reducer", "exact:inspect_every=1,spectra=no.weight"])
def test_a_sync_that_needs_the_model_or_an_import_is_refused_before_any_trains(tmp_path, text_file, bad):
    with pytest.raises(Error, match=r"nowhere|no\.weight"):
        job(tmp_path / "all", text_file, sync=["exact", bad])
    assert not (tmp_path / "all").exists()


def test_each_sync_has_a_folder_of_its_own(tmp_path):
    syncs = ["powersgd:rank=4", "gossip:topology=0-1/1-2", "a.B:x=1/2", "a.B:x=1_2", f"a.B:x={'9' * 300}"]
    folders = [folder_of(tmp_path, sync) for sync in syncs]
    for folder in folders:
        folder.mkdir()
    assert folders[0] == folder_of(tmp_path, "powersgd: rank = 4") == tmp_path / "powersgd-rank=4"
    assert len(list(tmp_path.iterdir())) == len(syncs)


@distributed(2)
def test_a_rank_that_the_exact_plan_would_leave_idle_takes_part_in_a_comparison(tmp_path, text_file):
    def as_on_a_slow_link(planner, present, terms):
        planner._planned = planner.topology_of(Data(ranks="0"))

    Planner._choose = as_on_a_slow_link
    result = job(tmp_path, text_file, steps=3, sync=["exact", "half"])
    assert all(result.shares)
    assert all(all(line["rows"]) for each in result.runs for line in lines(each.folder / "metrics.jsonl"))
