"""The manual against the product: its links lead somewhere, and its flags exist."""

import re
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt
from support import ROOT, call

from train_procgen.__main__ import _COMMANDS
from train_procgen.settings.training import TrainConfig

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "logs" / "README.md"]
FLAG = r"(?<![\w-])--[a-z][\w-]*"
OTHER_PROGRAMS_FLAGS = {"--bind-to", "--map-by", "--logdir"}  # Open MPI's and TensorBoard's


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links_of(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in inline]
    return [link for link in map(urlsplit, filter(None, targets)) if not link.scheme]


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    tokens = tokens_of(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in links_of(page):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors_of(target), link.geturl()


def test_the_readme_links_to_every_page():
    assert {ROOT / link.path for link in links_of(MANUAL[0])} >= set(MANUAL[1:])


def test_every_flag_in_the_manual_exists():
    known = set(OTHER_PROGRAMS_FLAGS)
    for command in _COMMANDS:
        known.update(re.findall(FLAG, call(command, "--help").stdout))
    for source in (*MANUAL, *(ROOT / "examples").glob("*.py")):  # the options of users' methods
        known.update(f"--{name}" for name in re.findall(r"(\w+) = option\(", source.read_text()))
    known.update(re.findall(FLAG, (ROOT / "examples" / "export" / "convert.py").read_text()))
    for page in MANUAL:
        prose = re.sub(r"\]\([^)]*\)", "]", page.read_text())
        assert set(re.findall(FLAG, prose)) - known == set(), page.name


def test_the_table_of_defaults():
    section = (ROOT / "docs" / "training.md").read_text().partition("## The defaults")[2]
    found = dict(re.findall(r"`--(\w+)` \| (\S+)", section.partition("##")[0]))
    assert len(found) == 12
    assert found == {name: str(getattr(TrainConfig(), name)) for name in found}
