"""The README, the docs and the notebooks: their snippets run, and their links lead somewhere."""

import re
import runpy

import pytest

from tests.support.pages import PAGES, ROOT, needs_devices, run_snippets, snippets


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name == "README.md" else pytest.mark.slow)
        for page in PAGES
        if snippets(page) and not needs_devices(page)
    ],
)
def test_the_snippets_run(page, tmp_path):
    run_snippets(page, tmp_path)


def test_the_api_reference_is_what_the_docstrings_give():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    script = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run python docs/write_api.py"


@pytest.mark.parametrize("page", [page for page in PAGES if page.suffix == ".md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
