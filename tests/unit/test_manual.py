"""The manual's length, its links, and the commands of its walk-through."""

import re
import sys
from pathlib import Path

import pytest

from kxlab.checks import registry
from support import mini
from support.walkthrough import check_walkthrough

REPOSITORY_ROOT = Path(__file__).parents[2]
README_PATH = REPOSITORY_ROOT / "README.md"
MANUAL_PATHS = sorted(REPOSITORY_ROOT.glob("docs/*.md"))
MAX_WORD_COUNT = 17_600


def read_prose(path):
    """Return the text of the Markdown file `path` without its code blocks."""
    return re.sub(r"(?s)```.*?```", "", path.read_text())


def list_links(path):
    return re.findall(r"\]\((?!https?://)([^)]+)\)", read_prose(path))


def list_anchors(path):
    """Return the anchors that GitHub gives the headings of `path`."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_valid_link(page_path, link):
    name, _, anchor = link.partition("#")
    target_path = page_path.parent / name if name else page_path
    return target_path.exists() and (not anchor or anchor in list_anchors(target_path))


def test_the_manual_is_within_its_word_limit():
    assert 0 < sum(len(path.read_text().split()) for path in MANUAL_PATHS) < MAX_WORD_COUNT


@pytest.mark.parametrize(
    "path", [README_PATH, REPOSITORY_ROOT / "CHANGELOG.md", *MANUAL_PATHS], ids=lambda x: x.name
)
def test_relative_links_and_anchors_resolve(path):
    assert [link for link in list_links(path) if not is_valid_link(path, link)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{path.name}" for path in MANUAL_PATHS} <= set(list_links(README_PATH))


def test_every_page_that_another_file_names_exists():
    names = mini.run_git(REPOSITORY_ROOT, "grep", "-ohE", r"docs/[a-z-]+\.md").split()
    assert names
    assert [name for name in names if not (REPOSITORY_ROOT / name).exists()] == []


def test_every_check_has_a_section():
    anchors = list_anchors(REPOSITORY_ROOT / "docs/checks.md")
    assert set(registry.CHECKS) <= set(anchors)


def test_the_walkthrough_leads_from_a_faulty_branch_to_a_tested_series(tmp_path):
    check_walkthrough(tmp_path, Path(sys.executable).parent)
