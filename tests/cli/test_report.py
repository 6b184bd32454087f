import json
import subprocess
import sys

import pytest

from tests.report.folders import RELEASED, entry, lines, write


def test_one_folder_gets_its_report_and_several_get_one_here(oddfleet, tmp_path):
    write(tmp_path / "runs/a", lines(8, ranks=entry(waits=(0.7, 0))), host="\x1b[2J")
    write(tmp_path / "runs/b", lines(8, ranks=entry()))
    status, out, _ = oddfleet("report", "runs/a")
    assert (status, out.splitlines()[1], "\x1b" in out) == (0, "Wrote runs/a/report.html", False)
    assert out.startswith("a: One rank limits this run")

    figures = json.loads(oddfleet("report", "runs/a", "runs/b", "--json").out)
    assert [(run["name"], run["steps"], run["step_seconds"]) for run in figures["runs"]] == [("a", 8, 1), ("b", 8, 1)]
    assert figures["runs"][0]["ranks"][0]["waiting_seconds"] == pytest.approx(0.7)
    assert oddfleet("report", "runs").status == 0
    assert (tmp_path / "runs/report.html").read_text() == (tmp_path / figures["report"]).read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no folder nowhere"),
        (["run/plan.json"], "is a file"),
        (["empty"], "holds no metrics.jsonl"),
        (["later"], "Upgrade oddfleet"),
        (["run", "--out", "run/metrics.jsonl"], "an HTML file"),
        (["run", "--out", "empty"], "empty/report.html"),
        (["run", "--out", "nowhere/a.html"], "Can't write the report"),
    ],
)
def test_a_mistake_gets_one_message(oddfleet, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    write(tmp_path / "run", lines(2))
    (write(tmp_path / "later", lines(2)) / "run.json").write_text('{"format": "oddfleet-run", "version": 2}')
    status, out, err = oddfleet("report", *arguments)
    assert (status, out, message in err) == (2, "", True), err
    assert not list(tmp_path.rglob("*.html"))


def test_it_needs_no_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from oddfleet.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "report", RELEASED, "--out", tmp_path / "a.html"], check=True)
    assert "limits this run" in (tmp_path / "a.html").read_text()
