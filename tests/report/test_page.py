"""The page, from folders that are whole, damaged, long and wide."""

import json
import math
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet.config.plan import Alternative
from oddfleet.report.history import RunHistory, merged
from oddfleet.report.page.chart import Axis
from oddfleet.report.page.document import draw_report
from oddfleet.report.run import RecordedRun, read_run, read_runs
from tests.report.folders import MARKUP, RELEASED, Page, entry, full_of_markup, lines, page, write


def curves(shown, name):
    """Each chart's line of that name, with its points in the axes' units."""

    def read(scale, place):
        low, high, is_log, *_ = json.loads(scale)
        return 10 ** (low + (high - low) * place) if is_log else low + (high - low) * place

    found = []
    for _, element in shown.elements:
        if element.get("class") == "plot":
            x, y = element["data-x"], element["data-y"]
        elif element.get("data-name") == name:
            points = re.findall(r"([\d.]+) ([\d.]+)", element["d"])
            found.append([(read(x, float(a) / 1000), read(y, 1 - float(b) / 1000)) for a, b in points])
    return found


def close_to(points):
    return [pytest.approx(point, abs=1e-3) for point in points]


def test_loss_is_drawn_by_step_time_and_bytes(tmp_path):
    records = lines(4, seconds=2.5, between_seconds=0.5, bytes_sent=7e6, predicted_seconds=2.25)
    records[1]["eval_loss"] = 3.5
    shown = page(write(tmp_path, records))
    assert curves(shown, "training") == [close_to((n * size, 1 + 4 / n) for n in (1, 2, 3, 4)) for size in (1, 3, 7)]
    assert curves(shown, "held-out") == [close_to([(2 * size, 3.5)]) for size in (1, 3, 7)]
    for name, seconds in (("measured", 2.5), ("predicted", 2.25)):
        assert curves(shown, name) == [close_to((n, seconds) for n in (1, 2, 3, 4))]
    assert not any(title in shown.text for title in ("Expert load", "Consensus", "timeline"))


def test_shares_expert_load_consensus_and_runners_up_show_where_they_apply(tmp_path):
    loads = {"load/a.moe/0": 0.75, "load/a.moe/1": 0.25}
    records = lines(4, metrics=loads, diagnostics={"consensus_distance": 0.5}, ranks=entry())
    records[2]["rows"] = records[3]["rows"] = [6, 2]
    others = Alternative(layout="sharded", predicted_seconds=1.5), Alternative(layout="experts", reason="No room.")
    shown = page(write(tmp_path / "a", records, alternatives=others, predicted_bytes=(25 * 10**7,) * 2))
    assert re.findall(r"[\d.]+ ([\d.]+)", shown.all("path", "area")[0]["d"])[:4] == ["500.00"] * 2 + ["250.00"] * 2
    assert "expert 0: 75.0%" in shown.titles
    assert curves(shown, "busiest expert")[0][0] == pytest.approx((1, 1.5), abs=1e-3)
    assert curves(shown, "a") == [close_to((n, 0.5) for n in (1, 2, 3, 4))]
    assert all(text in shown.text for text in ("sharded1.50 s", "No room.", "250 MB300 MB"))


def test_runs_are_overlaid_under_names_that_tell_them_apart(tmp_path):
    folders = [write(tmp_path / name / "run", lines(3, bytes_sent=sent)) for name, sent in (("a", 1e9), ("b", 1e3))]
    shown = page(*folders, folders[0])
    assert len(curves(shown, "a/run")) == len(curves(shown, "b/run")) == 4
    assert curves(shown, "b/run")[2][0] == pytest.approx((1e-6, 5), rel=1e-3)  # In GB, on a logarithmic axis.
    assert shown.text.count("limits this run") == 2


def test_text_stays_text_and_nothing_is_fetched(tmp_path):
    odd = full_of_markup(tmp_path)
    for shown in (page(odd), page(odd, RELEASED)):
        assert shown.text.count(MARKUP) > 10
        assert len(shown.all("script")) == 1
        assert not [found for _, found in shown.elements if "id" in found or "src" in found]
        assert not re.search(r"https?:|url\(|@import", shown.html)
    assert "a?b" in draw_report([RecordedRun("a\udc80b", RunHistory())])


def test_a_released_folder_gives_a_report():
    shown = page(RELEASED)
    assert [loss for _, loss in curves(shown, "training")[0]] == pytest.approx([1.4652, 0.9845, 1.1496], abs=1e-3)
    assert all(text in shown.text for text in ("5.06 ms", "66.7%", "AMD EPYC", "Only rank 0's"))


def test_a_folder_that_is_cut_off_anywhere_gives_a_report(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    whole = (folder / "metrics.jsonl").read_bytes()
    for name in ("run.json", "plan.json", "fleet.json"):
        (folder / name).write_bytes((folder / name).read_bytes()[:30])
    for end in range(0, len(whole), 97):
        (folder / "metrics.jsonl").write_bytes(whole[:end] + b"\0" * (end % 2))
        shown, steps = page(folder), whole[:end].count(b"\n")
        assert len((curves(shown, "training") or [[]])[0]) == steps
        assert "plan.json is left out" in shown.text
        assert not end or f"Line {steps + 1} of metrics.jsonl is cut short" in shown.text


@pytest.mark.parametrize("layout", ["pipeline", "sharded", "experts", "spmd"])
def test_damaged_decisions_cost_only_their_picture(tmp_path, layout):
    shown = page(write(tmp_path, lines(3), layout=layout, decisions={"stages": 1, "rows": 2, "owners": [[7]]}))
    assert "are damaged" in shown.text
    assert curves(shown, "training")


def test_losses_that_are_not_finite_leave_marked_gaps(tmp_path):
    records = lines(6)
    records[2] |= {"loss": None, "skipped": True}
    records[4]["loss"] = math.nan
    shown = page(write(tmp_path, records))
    assert [round(step) for step, _ in curves(shown, "training")[0]] == [1, 2, 4, 6]
    assert [shown.all("path", kind)[0]["d"].count("M") for kind in ("line", "skip")] == [3, 2]
    assert "No finite value" in page(write(tmp_path, lines(3, loss=None))).text


def test_a_long_run_on_many_ranks_makes_a_small_page_that_keeps_its_spikes(tmp_path):
    run = read_run(write(tmp_path, lines(9, size=64, ranks=entry(waits=[0.1] * 64)), size=64))
    for step in range(10, 20_001):
        run.history.add({"step": step, "loss": 30 if step == 7777 else 1, "seconds": 1, "rows": (step % 7, *[3] * 63)})
    shown = Page(draw_report([run]))
    assert len(shown.html) < 250_000
    assert len(run.history.buckets) <= 256
    assert merged(run.history.buckets).highest == 30
    assert len(shown.all("path", "area")) == 64
    assert "Steps20,000" in shown.text


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=20), st.integers(1, 60))
@settings(max_examples=15)
def test_buckets_keep_the_mean_and_the_range(losses, times):
    history = RunHistory()
    for step, loss in enumerate(losses * times):
        history.add({"step": step, "loss": loss})
    whole = merged(history.buckets)
    assert (whole.steps, whole.lowest, whole.highest) == (len(losses) * times, min(losses), max(losses))
    assert whole.mean("loss") == pytest.approx(math.fsum(losses) / len(losses), abs=1e-6)


@given(st.lists(st.floats(-1e100, 1e100), max_size=4), st.sampled_from(["number", "steps", "seconds"]), st.booleans())
def test_an_axis_keeps_its_values_in_order_under_a_few_distinct_labels(values, quantity, vertical):
    axis = Axis(values, quantity, vertical=vertical, may_log=True)
    places, labels = list(axis.place(sorted(values))), [text for _, text in axis.labels()]
    assert places == sorted(places)
    assert 1 <= len(set(labels)) == len(labels) <= 8


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "x", 1, 2.5])
VALUES = LEAVES | st.lists(LEAVES, max_size=3)
INNER = st.dictionaries(st.sampled_from([*entry(), "consensus_distance", "load/a/0", "sync"]), VALUES, max_size=3)
FIELDS = [*lines(1)[0], "metrics", "diagnostics", "shares", "eval_loss", "predicted_seconds", "between_seconds"]


@given(st.lists(st.tuples(st.dictionaries(st.sampled_from(FIELDS), VALUES | INNER, max_size=4), INNER), max_size=4))
@settings(max_examples=25)
def test_no_value_in_a_line_breaks_the_page(changes):
    history, (released,) = RunHistory(), read_runs([RELEASED])
    for line, (fields, ranks) in zip(lines(4), changes, strict=False):
        history.add(line | {"ranks": entry(waits=(0.5, 0.2)) | ranks} | fields)
    run = RecordedRun("run", history, released.plan, released.fleet)
    for runs in ([run], [run, released]):
        assert not re.search(r"\b(nan|inf)\b[%A-Z ]", draw_report(runs).partition("<body>")[2].replace("<b>", ""))
