import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from oddfleet.config.options import SCHEDULES
from oddfleet.config.settings import parse_layout
from oddfleet.layouts.pipeline.schedule import PassCosts
from oddfleet.layouts.pipeline.schedule_search import make_schedule

SVG = "{http://www.w3.org/2000/svg}"


def figures(oddfleet, line):
    status, out, _ = oddfleet("schedule", "--json", *line.split())
    assert status == 0
    return json.loads(out)


def test_json_gives_the_bubble_and_the_orders(oddfleet):
    found = figures(oddfleet, "--kind zb-h1 --stages 4 --microbatches 8")
    assert found["orders"][1] == "FFFBFBWFBWFBWFBWFBWBWBWW"
    assert (found["bubble"], found["time"]) == (pytest.approx(3 / 27), 27)


def test_every_flag_reaches_the_schedule(oddfleet):
    paper = "--stages 8 --microbatches 24 --costs 29.718,29.444,19.927,0.527"
    assert round(figures(oddfleet, f"{paper} --kind 1f1b")["bubble"], 4) == 0.2347
    roomy, tight = (figures(oddfleet, f"{paper} --memory {memory} --kept 0.432") for memory in (16, 8))
    assert roomy["bubble"] < 0.0029 < tight["bubble"] <= 0.1324
    assert (max(roomy["peaks"]), max(tight["peaks"])) == (pytest.approx(16), pytest.approx(8))
    assert figures(oddfleet, "--kind zb-h1 --kept 0.25")["peaks"][-1] == 1.75
    assert figures(oddfleet, "--kind 1f1b --warmup 6")["orders"][0].startswith("FFFFFFB")
    assert figures(oddfleet, "--stages 2 --speeds 1,0.25")["time"] == 1 + 8 * 12


def test_the_terminal_shows_each_pass_at_its_time(oddfleet):
    _, out, _ = oddfleet("schedule", "--kind", "1f1b", "--stages", 2, "--microbatches", 2, COLUMNS="36")
    assert out.splitlines()[:2] == ["stage 0 F0 F1 ......B0 W0 ...B1 W1 ", "stage 1 ...F0 B0 W0 F1 B1 W1 ......"]
    assert "bubble rate 0.3333" in out


def test_a_long_schedule_goes_on_in_bands_and_loses_no_pass(oddfleet):
    line = "--kind zb-v --stages 3 --microbatches 20"
    _, out, _ = oddfleet("schedule", *line.split(), COLUMNS="60")
    bands = [text.removeprefix("stage 2 ") for text in out.splitlines() if text.startswith("stage 2")]
    assert [len(band) for band in bands[:-1]] == [52, 52]
    assert "".join(bands).replace(".", "").upper() == figures(oddfleet, line)["orders"][2]


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("costs", ["2,3,1,0.5", "1,2,0,0", "0,1e-9,0,1e20"])
def test_every_kind_is_drawn_with_a_box_for_each_pass(oddfleet, tmp_path, kind, costs):
    line = ["schedule", "--kind", kind, "--costs", costs, "--stages", 3, "--microbatches", 2]
    assert oddfleet(*line).status == oddfleet(*line, "--svg", "a.svg").status == 0
    boxes = ElementTree.parse(tmp_path / "a.svg").findall(f".//{SVG}g/{SVG}title")
    assert len({box.text for box in boxes}) == (36 if kind == "zb-v" else 18)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--kind zb", "Unknown schedule 'zb'"),
        ("--stages 0", "--stages"),
        ("--microbatches 999999999", "at most"),
        ("--warmup 0", "--warmup"),
        ("--costs 1,2", "--costs takes four times"),
        ("--costs 1,1,x,0", "--costs takes four times"),
        ("--costs 1,1,nan,0", "--costs takes four times"),
        ("--costs 1,-1,1,0", "no time below 0"),
        ("--costs 0,0,0,1", "a pass that takes some"),
        ("--speeds 1,1", "each of the 4 stages"),
        ("--speeds 1,1,0,1", "above 0"),
        ("--kept 2", "--kept takes a fraction"),
        ("--memory 0.5", "--memory must be at least 1"),
        ("--memory 2 --warmup 3", "a warm-up of 3"),
        ("--kind gpipe --memory 4", "gpipe holds up to 8"),
        ("--svg missing/a.svg", "Can't save to missing/a.svg"),
    ],
)
def test_a_mistake_gets_one_message(oddfleet, line, message):
    status, out, err = oddfleet("schedule", *line.split())
    assert (status, out) == (2, "")
    assert message in err


def test_it_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from oddfleet.cli import main; main(['schedule'])"
    assert "bubble rate" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


def test_a_schedule_is_taken_as_the_command_prints_it(oddfleet):
    for kind in ("zb-h1", "zb-v", "1f1b"):
        _, out, _ = oddfleet("schedule", "--kind", kind, "--stages", "2", "--microbatches", "3")
        options = parse_layout(out.splitlines()[-1].removeprefix("As a layout: "))
        assert parse_layout(f"pipeline:schedule={out.partition('F forward')[0]}") == options
        costs = PassCosts.uniform(2, chunks=4 if kind == "zb-v" else 2)
        assert make_schedule(options.schedule, 2, 3, costs).orders == make_schedule(kind, 2, 3, costs).orders
        assert oddfleet("schedule", "--kind", options.schedule)[1].splitlines()[-1] == out.splitlines()[-1]
