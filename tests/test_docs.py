"""The manual's links lead somewhere, and what it copies from the repository is current."""

import re

import pytest

from tests.jobs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path if path else page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target} has no heading for #{anchor}"


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(ROOT / "README.md")}


def test_the_source_paths_on_the_contributors_page_exist():
    paths = re.findall(r"`(_\w+/[\w/.]*)`", prose(ROOT / "docs/contributing.md"))
    assert paths and [path for path in paths if not (ROOT / "src/initwatch" / path).exists()] == []


def test_the_worked_source_is_shown_whole():
    source = (ROOT / "examples/node_health_source.py").read_text()
    assert f"```python\n{source}```" in (ROOT / "docs/contributing.md").read_text()
