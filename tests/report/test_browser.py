"""The report in a real browser."""

import pytest

from oddfleet.report.page.document import write_report
from oddfleet.report.run import read_runs
from tests.report import folders
from tests.report.browser import find_browser, open_tab

POINT_AT_THE_FIRST_STEP = """
    const plot = document.querySelector(".plot");
    plot.dispatchEvent(new PointerEvent("pointermove", {clientX: plot.getBoundingClientRect().left}));
    [...plot.querySelectorAll(".tip small, .tip span, .tip b")].map(each => each.textContent)
"""
SMALLEST_WIDTH = "Math.min(...[...document.querySelectorAll('path.line')].map(p => p.getBoundingClientRect().width))"


def test_a_page_shows_in_light_and_dark_wide_and_narrow_and_asks_for_nothing(tmp_path):
    if not (command := find_browser()):
        pytest.skip("needs Chromium, and a network namespace for it")
    odd, one, both = folders.full_of_markup(tmp_path), tmp_path / "one.html", tmp_path / "both.html"
    write_report(read_runs([odd]), one)
    write_report(read_runs([odd, folders.RELEASED]), both)
    with open_tab(command, tmp_path / "profile") as tab:
        backgrounds = set()
        for file, width, scheme in [(both, 1280, "light"), (both, 360, "dark"), (one, 360, "light")]:
            tab.show(file, width, scheme)
            tab.value("document.querySelectorAll('details').forEach(each => each.open = true)")
            assert tab.value("document.documentElement.scrollWidth") == width
            assert tab.value(SMALLEST_WIDTH) > 20
            assert tab.value("document.getElementById('theirs')") is None
            assert folders.MARKUP in tab.value("document.body.innerText")
            backgrounds.add(tab.value("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
        assert tab.value("document.title").startswith(odd.name)
        assert tab.value(POINT_AT_THE_FIRST_STEP) == ["step 1", "training", "5", "held-out", "2"]
        asked = {event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")}
        assert asked - {"data:,"} == {one.as_uri(), both.as_uri()}
        assert not tab.heard("Runtime.exceptionThrown") + tab.heard("Log.entryAdded")
