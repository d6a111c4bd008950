"""The manual's links lead somewhere, and its Python samples run."""

import re
from pathlib import Path

import pytest

from support.jobs import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    """A block that follows the comment `fragment` cannot run alone."""
    found = re.findall(
        r"(<!-- fragment -->\s*)?^```python\n(.*?)^```", page.read_text(), re.S | re.M
    )
    return [(bool(fragment), code) for fragment, code in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_fragments_are_python(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    for _, code in samples(page):
        compile(code, page.name, "exec")


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.long
@pytest.mark.parametrize(
    "page", [p for p in PAGES if not all(f for f, _ in samples(p))], ids=lambda page: page.name
)
def test_a_pages_samples_run_in_order(tmp_path, page):
    job = run(tmp_path, "\n".join(code for fragment, code in samples(page) if not fragment))
    assert job.code == 0, job.stderr
