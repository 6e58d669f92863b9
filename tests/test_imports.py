"""What the package imports, and in which direction."""

import ast
import pathlib
import subprocess
import sys

import jax

import rnnkit

LEVELS = [
    ["core"],
    ["rng"],
    ["cells"],
    ["backends", "carry", "parameters"],
    ["layers", "serialization"],
    ["linear", "linen", "nnx", "convert", "testing", "__main__"],
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_folder_imports_only_from_earlier_levels():
    level = {folder: index for index, folders in enumerate(LEVELS) for folder in folders}
    root = pathlib.Path(rnnkit.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        folder = path.relative_to(root).parts[0].removesuffix(".py")
        for module in imported_modules(path):
            assert "._src" not in module, path
            if module.startswith("rnnkit.") and (other := module.split(".")[1]) != folder:
                assert level[other] < level[folder], f"{path} imports {module}"


def test_imports_load_no_more_than_they_need():
    program = """if True:
        import sys, rnnkit
        assert not {"flax", "chex", "torch", "keras", "onnx", "llvmlite"} & sys.modules.keys()
        rnnkit.linen.LSTM
        assert "flax.nnx" not in sys.modules
        sys.modules["flax.nnx"] = None
        import rnnkit.nnx
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: rnnkit.nnx needs flax.nnx")
    assert jax.__version__ in last_line
    assert "pip install" in last_line
