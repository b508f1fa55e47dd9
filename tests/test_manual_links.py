"""Every link in the manual, and every mention of one of its pages in the code, leads somewhere."""

import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = ("agent", "broker", "tui", "perf", "screenshots")


@cache
def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "code", prose_of(page)))
    return [target for target in targets if "://" not in target]


def resolves(target, page):
    path, _, anchor = target.partition("#")
    file = page.parent / path if path else page
    return file.exists() and (not anchor or anchor in anchors_of(file))


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, target) for page in PAGES for target in links_in(page)]
    assert len(links) > 100
    assert [f"{page.name}: {target}" for page, target in links if not resolves(target, page)] == []


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    linked = {ROOT / target.partition("#")[0] for target in links_in(readme)}
    assert [page.name for page in pages if page not in linked] == []


def test_the_pages_that_the_code_mentions_exist():
    mentions = {
        (file, target)
        for folder in SOURCE_FOLDERS
        for file in (ROOT / folder).rglob("*.py")
        for target in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert mentions
    assert [
        f"{file}: {target}" for file, target in mentions if not resolves(target, PAGES[0])
    ] == []
