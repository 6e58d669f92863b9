"""Every Python snippet in the README, the docs and the notebooks runs. A page's snippets share names."""

import json
import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PEERS = {"keras", "onnx", "onnxruntime", "safetensors", "torch"}


def snippets(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]


PAGES = [
    path
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "notebooks/*.ipynb")
    for path in sorted(ROOT.glob(pattern))
]


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for snippet in snippets(page):
        if "from flax import nnx" in snippet:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        for module in PEERS & set(re.findall(r"^(?:import|from) (\w+)", snippet, re.MULTILINE)):
            pytest.importorskip(module)
        exec(compile(snippet, str(page), "exec"), names)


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
