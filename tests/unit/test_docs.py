"""The manual names only what exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("postfix-examples/**/*.md")]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_each_rule_names_a_test_that_exists():
    named = re.findall(r"`(\S+\.py)::(\w+)`", (ROOT / "docs/dev/conformance.md").read_text())
    assert len(named) > 50
    for path, test in named:
        assert f"def {test}(" in (ROOT / "tests" / path).read_text(), test


def test_the_readme_lists_every_page():
    listed = re.findall(
        r"\((docs/[\w/-]+\.md)[#)]", (ROOT / "README.md").read_text().split("## Manual")[1]
    )
    assert set(listed) == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}
