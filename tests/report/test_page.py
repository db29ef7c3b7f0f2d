"""Drives the page in headless Chromium."""

import json
import re
import sys
import time
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest

import onemesh as om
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


SMALLEST_LABEL = """Math.min(...[...document.querySelectorAll("svg text")].map(
    text => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b)))"""
LEAST_GAP = """Math.min(...[...document.querySelectorAll(".buffers td")].map(cell => {
    const text = document.createRange();
    text.selectNodeContents(cell);
    return cell.getBoundingClientRect().width - text.getBoundingClientRect().width}))"""
PLAN = {
    "device": "h100-80gb",
    "usable_bytes": 70 << 30,
    "candidates": [
        {"mesh": {"fsdp": 8 // tp, "tp": tp}, "microbatch": 1, "seconds": 2 * tp, "peak_bytes": 40 * tp << 30}
        | {"fits": tp < 2, "time": {"compute": 1.5, "tp": 2 * tp - 1.5}, "memory": {"weights": 40 * tp << 30}}
        for tp in (1, 2)
    ],
}


def slow_on_rank_1(piece):
    time.sleep(0.3 * (om.communicator().rank == 1))
    return piece


@pytest.mark.parametrize("width", [320, 1280])
def test_the_page_leads_with_the_finding_and_is_readable_on_a_phone(open_report, tmp_path, width):
    x = om.ones(6, device_mesh=om.init_device_mesh("cpu", (3,)), placements=[om.Shard(0)])
    slow = om.local_map(slow_on_rank_1, [om.Shard(0)])
    slow(x).sum().item()
    with om.profile() as profile:
        time.sleep(0.1)
        _, line = slow(x).sum().item(), sys._getframe().f_lineno
    profile.export_chrome_trace(tmp_path / "trace.json")
    options = "--profile", tmp_path / "trace.json", "--plan", write(tmp_path, json.dumps(PLAN))
    page = open_report(*options, width=width, touch=width < 500)
    assert re.search(
        rf"for worker 1, most of all in .*slow_on_rank_1.* at test_page.py:{line}",
        page.inner_text("#finding"),
    )
    assert re.search(r"worker 0: .* waits \d+ ms for others", page.inner_text("#timeline-totals"))
    lanes = page.locator("#timeline-chart path.compute").bounding_box()
    assert lanes["x"] - page.locator("#timeline-chart svg").bounding_box()["x"] < 75
    assert page.locator("#plan-bars .bar").all_inner_texts() == ["2 s", "4 s", "40 GiB", "80 GiB ✗"]

    shown = {"#plan-bars .bar": "compute: 1.5 s", "#memory svg": " at ", "#times-chart svg": "ring"}
    for selector, text in (shown | {"#network-pictures circle": ""}).items():
        (page.tap if width < 500 else page.hover)(f"{selector} >> nth=0")
        assert page.is_visible("#tip") and text in page.inner_text("#tip")
    page.select_option("#ranks", "12")
    for mode in "123":
        press(page, mode, "End")
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        assert page.evaluate(SMALLEST_LABEL) > 10.5 and page.evaluate(LEAST_GAP) >= 4
    assert page.evaluate("document.querySelector('nav').scrollWidth <= innerWidth")
    assert_sound(page)


def test_hundreds_of_workers_fit_one_screen(open_report, trace_file):
    page = open_report(
        "--profile", trace_file([(n, 0, "compute", "mm", 0, 100 + (n == 77) * 50) for n in range(400)])
    )
    assert page.locator("#timeline-chart svg").bounding_box()["height"] < 700
    assert page.inner_text("#timeline-totals .bars > span").startswith("worker 77:")
    assert 10 < page.locator("#timeline-chart text", has_text="worker").count() <= 40


def test_keys_work_whatever_has_the_focus_and_each_collective_shows_its_senders(open_report):
    page = open_report()
    page.focus("#ranks")
    press(page, "3", "ArrowRight")
    assert (page.input_value("#ranks"), page.input_value("#position")) == ("4", "1")
    assert page.locator(".senders").all_inner_texts()[2].replace("\xa0", "") == "3→0, 0→1, 1→2, 2→3"
    page.focus("#next")
    press(page, " ")
    assert (page.input_value("#position"), page.inner_text("#play")) == ("2", "Play")
    page.click("#back")
    press(page, " ")
    assert page.inner_text("#play") == "Pause"


def test_the_grid_names_no_crossing_that_it_has_not_priced(open_report):
    strong, weak = (
        open_report("--hosts", 16, "--shape", "512x512").locator("#grid-curves .caption").all_inner_texts()
    )
    assert re.search(
        r"is \d+% at \d+ workers? and \d+% at \d+ workers, so it falls below 80% between them", strong
    )
    assert re.search(r"\d+% at \d+ workers", weak)
