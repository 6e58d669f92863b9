"""What only a new process shows of the native path: its first use, its absence, and JAX's cache."""

import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import assert_close, normal, random_params

pytestmark = pytest.mark.slow

SETUP = """
import jax, numpy as np, rnnkit
from tests.support.helpers import assert_close, normal, random_params
from tests.support.programs import kernel_calls
rnn, reference = rnnkit.GRU(4), rnnkit.GRU(4, implementation="reference")
params, xs = random_params(rnn, 3), normal(0, 2, 6, 3)
def gradient(rnn):
    return jax.grad(lambda xs: rnn.apply(params, xs)[1].sum())
"""


def run(*parts):
    program = "\n".join(map(textwrap.dedent, parts))
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "first_use",
    [
        "function = jax.jit(jax.vmap(gradient(rnn)))",
        """
        jax.set_mesh(jax.make_mesh((2,), ("data",)))
        xs = jax.device_put(xs, jax.P("data"))
        function = jax.jit(jax.shard_map(gradient(rnn), out_specs=jax.P("data")))
        """,
        """
        for flag in ("disable_jit", "debug_nans", "enable_x64", "check_tracer_leaks"):
            jax.config.update(f"jax_{flag}", True)
        jax.config.update("jax_numpy_dtype_promotion", "strict")
        gradient(rnn)(xs)
        jax.config.update("jax_disable_jit", False)
        function = jax.jit(gradient(rnn))
        """,
    ],
    ids=["jit of vmap", "shard_map under set_mesh", "debugging flags"],
)
def test_the_first_use_may_be_anywhere(first_use):
    check = """
        assert len(kernel_calls(function.lower(xs))) == 2
        assert_close(function(xs), gradient(reference)(xs))
    """
    run("import jax; jax.config.update('jax_num_cpu_devices', 2)", SETUP, first_use, check)


def test_without_llvmlite_the_default_is_the_portable_scan():
    check = """
        assert_close(gradient(rnn)(xs), gradient(reference)(xs))
        runpy.run_module("rnnkit", run_name="__main__")
    """
    report = run("import runpy, sys; sys.modules['llvmlite'] = None", SETUP, check)
    assert "float32: default xla;" in report
    assert "not native: it needs llvmlite" in report


def test_an_exported_function_and_its_gradient_run_without_rnnkit(tmp_path):
    rnn, xs = rnnkit.GRU(4), normal(0, 2, 6, 3)
    function = jax.jit(lambda xs: rnn.apply(random_params(rnn, 3), xs)[1].sum())
    (tmp_path / "exported").write_bytes(jax.export.export(function)(xs).serialize(vjp_order=1))
    np.save(tmp_path / "xs", xs)
    run(f"""
        import os, pathlib, sys
        sys.modules["rnnkit"] = sys.modules["llvmlite"] = None
        import jax, numpy as np
        os.chdir({str(tmp_path)!r})
        exported = jax.export.deserialize(bytearray(pathlib.Path("exported").read_bytes()))
        np.savez("results", *jax.value_and_grad(exported.call)(np.load("xs.npy")))
    """)
    assert_close(tuple(np.load(tmp_path / "results.npz").values()), jax.value_and_grad(function)(xs))


def test_a_second_process_runs_the_kernels_from_the_persistent_cache(tmp_path):
    program = f"""
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.experimental.compilation_cache.compilation_cache.reset_cache()
        lowered, events = jax.jit(gradient(rnn)).lower(xs), []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        compiled = lowered.compile()
        print(len(kernel_calls(lowered)), "/jax/compilation_cache/cache_hits" in events)
        assert_close(compiled(xs), gradient(reference)(xs))
    """
    imports = "import jax.experimental.compilation_cache.compilation_cache"
    assert [run(imports, SETUP, program).strip() for _ in range(2)] == ["2 False", "2 True"]
