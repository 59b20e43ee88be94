"""How the benchmarks' runs become the manual's figures."""

import pytest

from bench import report, summary


def run(**seconds):
    info = {"name": "case", "seconds": seconds, "extras": ["naive"], "facts": {}}
    return {"machine_info": {}, "benchmarks": [{"group": "serving", "extra_info": info}]}


def test_a_speed_up_is_against_the_fastest_peer_of_its_own_run():
    runs = [
        run(fastmc=1.0, torch=4.0, engine=2.0, naive=0.1),
        run(fastmc=2.0, torch=1.0, engine=3.0, naive=0.1),
        run(fastmc=1.0, torch=5.0, engine=3.0, naive=0.1),
    ]
    [row] = summary.summarise(runs, {})["rows"]
    assert (row["peer"], row["speed_up"], row["over_torch"]) == ("engine", [0.5, 2.0, 3.0], [0.5, 4.0, 5.0])


def test_a_loss_is_bold_and_is_not_rounded_to_a_tie():
    assert report.ratios([0.96, 0.97, 1.02]) == "**0.96-1.02x**"
    assert report.ratios([2.01, 2.02, 2.04]) == "2.0x"


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_pages_show_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- /" in text
    assert report.rewritten(text, report.blocks(summary.load())) == text
