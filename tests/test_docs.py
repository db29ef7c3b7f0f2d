"""The manual's code runs, its links lead somewhere, and its reference names all that is public."""

import re
from pathlib import Path

import pytest

import onemesh as om
from onemesh.cli.main import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """Its `python` blocks, on the lines that they have in the page. Blocks marked `py` need more than this process."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        inside = inside and not line.startswith("```")
        lines.append(line if inside else "")
        inside = inside or line == "```python"
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page).strip()], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_reference_is_complete():
    named = " ".join(re.findall(r"`[^`]*`", (ROOT / "docs" / "reference.md").read_text()))
    assert [name for name in om.__all__ if getattr(om, name) and not re.search(rf"\b{name}\b", named)] == []
    assert [name for name in COMMANDS if f"onemesh {name}" not in named] == []
