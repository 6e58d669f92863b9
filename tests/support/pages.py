"""Finds and runs the Python snippets of the README, the docs and the notebooks."""

import contextlib
import json
import pathlib
import re
import warnings

import pytest

ROOT = pathlib.Path(__file__).parents[2]
PEERS = {"equinox", "keras", "onnx", "onnxruntime", "safetensors", "torch"}
PAGES = [
    path
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md", "notebooks/*.ipynb")
    for path in sorted(ROOT.glob(pattern))
]


def snippets(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]


def needs_devices(page):
    return any("jax_num_cpu_devices" in snippet for snippet in snippets(page))


def run_snippets(page, folder):
    """A page's snippets share their names. The test skips at the first whose library is missing."""
    names = {"__name__": "page"}
    with contextlib.chdir(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        for snippet in snippets(page):
            if "from flax import nnx" in snippet:
                pytest.importorskip("flax.nnx", exc_type=ImportError)
            for module in PEERS & set(re.findall(r"^(?:import|from) (\w+)", snippet, re.MULTILINE)):
                pytest.importorskip(module)
            exec(compile(snippet, str(page), "exec"), names)
