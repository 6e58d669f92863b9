import os
import pathlib

import pytest

from rnnkit.backends import machine
from tests.gpu.h100 import RESERVE_SIZE


@pytest.fixture(autouse=True)
def _cuda_compilers(monkeypatch):
    import nvidia.cu13

    monkeypatch.setenv("PATH", str(pathlib.Path(nvidia.cu13.__path__[0], "bin")), prepend=os.pathsep)


@pytest.fixture
def cudnn(monkeypatch):
    """Lets "cudnn" be compiled. Of JAX's code it replaces only the workspace query, which needs a device."""
    from jaxlib import gpu_rnn

    monkeypatch.setattr(gpu_rnn, "compute_rnn_workspace_reserve_space_sizes", lambda *_: (1024, RESERVE_SIZE))
    monkeypatch.setattr(machine, "current", lambda: machine.Machine("cuda", (9, 0), (9, 19, 0)))
