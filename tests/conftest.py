import os

import jax
import pytest

os.environ["MPLBACKEND"] = "Agg"
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(params=["reference", "xla"])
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
