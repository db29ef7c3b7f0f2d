import json
import shutil

import pytest

from onemesh.cli.main import main


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("Chromium is not on PATH: install Debian's package chromium")
    api = pytest.importorskip("playwright.sync_api", reason="playwright is in the dev extra")
    with api.sync_playwright() as driver:
        running = driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield running
        running.close()


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a new report. The test fails if the page logs an error, or asks for anything but itself."""
    trouble, pages = [], []

    def open_page(*options, width=1280, motion="reduce", touch=False):
        path = tmp_path / f"page{len(pages)}.html"
        assert main(["report", "-o", str(path), *map(str, options)]) == 0
        page = browser.new_page(
            viewport={"width": width, "height": 900}, reduced_motion=motion, offline=True, has_touch=touch
        )
        page.set_default_timeout(120_000)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert trouble == []


@pytest.fixture
def trace_file(tmp_path):
    """Writes a trace from (worker, thread, category, name, start, length)."""

    def write(events):
        keys = "pid", "tid", "cat", "name", "ts", "dur"
        trace = {"traceEvents": [dict(zip(keys, event), ph="X") for event in events]}
        (tmp_path / "trace.json").write_text(json.dumps(trace))
        return tmp_path / "trace.json"

    return write
