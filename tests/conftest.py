"""Tests run on one CPU device, as most programs do. Those that need several are in tests/devices."""

import gc
import os

import jax
import pytest

os.environ["MPLBACKEND"] = "Agg"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_numpy_rank_promotion", "raise")

gc.set_threshold(100_000, 50, 50)  # Tracing makes many objects, and collecting them often is slow.

XLA_FLAGS = os.environ.get("XLA_FLAGS", "")


def set_optimizations(enabled):
    """Compiling is most of the suite's time, and turning these off nearly halves it."""
    jax.config.update("jax_disable_most_optimizations", not enabled)
    if jax.__version_info__ < (0, 11):  # Later releases have only the fusion emitters.
        emitters = f"--xla_cpu_use_fusion_emitters={str(enabled).lower()}"
        os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} --xla_flags_reset=true {emitters}"  # XLA then rereads them.


set_optimizations(False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Tests marked `optimized`, and those that compile for a GPU, get XLA's default optimisations."""
    set_optimizations(item.get_closest_marker("optimized") is not None or item.path.parent.name == "gpu")
    return (yield)


@pytest.fixture(params=["reference", "xla", "native"])
def implementation(request):
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
