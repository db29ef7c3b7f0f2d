"""Drives the page in headless Chromium."""

import json
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest

from onemesh.cli.main import main
from tests.clusters import NCCL_XML, OWN_FORMAT, nccl_log, write

CELLS = """tables => Object.fromEntries(tables.map(table => [table.dataset.script,
    [...table.querySelectorAll("tbody tr")].map(row => [...row.querySelectorAll("td")].map(
        cell => cell.matches(".spent") ? 0 : +cell.textContent))]))"""


def buffers(page):
    """The values on the screen, with 0 in a cell that is empty or is no part of the result."""
    return page.eval_on_selector_all(".buffers", CELLS)


def press(page, *keys):
    page.evaluate("document.getElementById('stage').scrollIntoView()")
    for key in keys:
        page.keyboard.press(key)


def results(ranks):
    def inputs(chunks):
        return np.outer(np.arange(1, ranks + 1), np.arange(1, chunks + 1))

    given, everyone = inputs(ranks), np.ones((ranks, 1), int)
    wanted = {
        "tree": everyone * inputs(4).sum(0),
        "broadcast": everyone * given[0],
        "reduce": np.eye(ranks, 1, dtype=int) * given.sum(0),
        "all_reduce": everyone * given.sum(0),
        "all_gather": everyone * given.diagonal(),
        "reduce_scatter": np.diag(given.sum(0)),
    }
    return {name: values.tolist() for name, values in wanted.items()}


def assert_sound(page):
    """Nothing is drawn from a missing number, and nothing sticks out of the window."""
    drawn = page.inner_html("main")
    assert [word for word in ("NaN", "undefined", "Infinity", "∞", "null") if word in drawn] == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_each_mode_steps_to_the_right_values(open_report):
    page = open_report()
    modes = {"1": ["all_reduce"], "2": ["tree"], "3": [name for name in results(2) if name != "tree"]}
    for ranks in (2, 5, 12):
        page.select_option("#ranks", str(ranks))
        for key, names in modes.items():
            press(page, key)
            steps, wanted = int(page.get_attribute("#position", "max")), {n: results(ranks)[n] for n in names}
            assert key == "2" or steps == 2 * (ranks - 1)
            press(page, *(["ArrowRight"] * (steps - 1) if ranks < 12 else ["End", "ArrowLeft"]))
            assert buffers(page) != wanted
            press(page, "ArrowRight")
            assert buffers(page) == wanted
            assert f"Step {steps} of {steps}." in page.inner_text("#narration")


def test_buttons_and_keys_play_pause_and_step(open_report):
    page = open_report(motion="no-preference")
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.click("#next")
    # Rank r has added chunk r - 2 of the rank before it.
    assert buffers(page)["all_reduce"] == [[1, 2, 15, 4], [2, 4, 6, 12], [5, 6, 9, 12], [4, 14, 12, 16]]
    page.click("#back")
    assert page.input_value("#position") == "0"
    press(page, " ")
    page.clock.run_for(1600)
    page.click("#play")
    page.clock.run_for(5000)
    assert (page.input_value("#position"), page.inner_text("#play")) == ("2", "Play")
    press(page, "+", " ")
    page.clock.run_for(20_000)
    assert (buffers(page)["all_reduce"], page.inner_text("#play")) == (results(5)["all_reduce"], "Play")


def test_markup_in_names_stays_text(open_report, tmp_path, trace_file):
    host, switch = "</script><img/src=x/onerror=alert(1)>", "<b>$data&amp;<!--"
    conf = f"SwitchName={switch} Nodes={host},n1\nSwitchName=plain Nodes=n2"
    xml = NCCL_XML.replace("ib0", "&lt;img src=x&gt;")
    trace = trace_file([(0, 0, "compute", "<img src=x>", 0, 5)])
    files = "--topology", write(tmp_path, conf), "--topology", write(tmp_path, xml, "xml"), "--profile", trace
    page = open_report(*files)
    source = Path(unquote(urlparse(page.url).path)).read_text()
    assert "<img" not in source and "<!--" not in source and source.count("</script>") == 2
    assert page.locator("img").count() == 0
    assert switch in page.inner_text("#uplinks") and "<img src=x>" in page.inner_text("#timeline")
    page.hover("#network-pictures circle >> nth=0")
    assert page.inner_text("#tip") == host


def test_four_hosts_show_what_the_order_saves(open_report, tmp_path):
    page = open_report("--topology", write(tmp_path, OWN_FORMAT), "--size", "16MiB", width=360)
    assert page.locator("#uplinks .bar").all_inner_texts() == ["48 MiB", "24 MiB"] * 2
    page.click("text=Double binary tree")
    assert page.locator("#uplinks .bar").all_inner_texts()[1::2] == ["16 MiB"] * 2
    assert page.is_hidden("#timeline") and page.is_hidden("#machine")
    assert_sound(page)


@pytest.mark.parametrize(
    ("conf", "options"),
    [
        ("".join(f"SwitchName=r{i} Nodes=n[00-39]x{i}\n" for i in range(25)), ["--shape", "64x512x512"]),
        (
            "SwitchName=a Nodes=x\nSwitchName=b Nodes=y Switches=a\nSwitchName=c Nodes=z",
            ["--shape", "99", "--periodic"],
        ),
        ("only", ["--size", "0"]),
        (NCCL_XML, []),
    ],
    ids=["1000 hosts", "irregular", "one rank", "one host"],
)
def test_any_cluster_is_drawn_wide_and_narrow(open_report, tmp_path, conf, options):
    page = open_report("--topology", write(tmp_path, conf), *options)
    assert_sound(page)
    page.set_viewport_size({"width": 360, "height": 700})
    page.eval_on_selector_all("button[aria-pressed=false]", "all => all.forEach(button => button.click())")
    assert_sound(page)


def test_measurements_are_dots_beside_the_curves(open_report, tmp_path):
    log = write(tmp_path, nccl_log(2, 4, {8: 20, 1 << 20: 90, 1 << 28: 6000}))
    assert main(["calibrate", log, "-o", str(tmp_path / "fit")]) == 0
    rows = [{"bytes": size, "seconds": 1e-5, "algorithm": "direct"} for size in (8, 1024)]
    bench = write(
        tmp_path, json.dumps({"collective": "gather", "workers": 2, "hosts": 1, "rows": rows}), "bench"
    )
    page = open_report("--calibration", tmp_path / "fit", "--hosts", 32, "--measured", bench)
    assert page.locator(".measured circle").count() == 3
    page.select_option("#times select", "gather, 2 ranks on 1 host (measured)")
    assert page.locator(".measured circle").count() == 2
    page.select_option("#times select", "NCCL all-reduce, 128 ranks on 32 hosts")
    assert "Cheapest: tree, then ring from" in page.inner_text("#times-chart")
    assert_sound(page)


def test_the_timeline_names_an_event_and_zooms(open_report, trace_file):
    events = [(0, 0, "compute", "mm", 0, 3000), (0, 0, "communication", "move", 3000, 1000)]
    page = open_report("--profile", trace_file(events))
    page.hover("#timeline-chart path.compute")
    assert page.inner_text("#tip") == "mm\ncompute, 3 ms"
    box = page.locator("#timeline-chart path.compute").bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + 10, box["y"] + 5)
    page.mouse.up()
    assert page.get_attribute("#timeline-chart path.communication", "d") == ""
    page.click("text=Show all")
    assert page.get_attribute("#timeline-chart path.communication", "d") != ""
    assert "75%" in page.inner_text("#timeline-totals")
