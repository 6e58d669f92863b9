"""The GPU paths on a mesh of several devices. Nothing is run."""

import functools

import jax
import numpy as np
import pytest

import rnnkit
from rnnkit.backends import Refusal, machine
from tests.backends.test_pallas import GRU, XS, for_cuda, kernels, needs_kernels, total


@needs_kernels
@pytest.mark.parametrize("axis_type", ["Manual", "Auto", "Explicit"])
def test_a_cluster_is_lowered_on_a_mesh(axis_type):
    function, split = jax.grad(functools.partial(total, GRU(70))), jax.P("data")
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType[axis_type.replace("Manual", "Auto")],))
    if axis_type == "Manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split)
    with jax.set_mesh(mesh):
        assert kernels(for_cuda(function, jax.device_put(XS, split))) == 2


def test_cudnn_refuses_shard_map(monkeypatch):
    monkeypatch.setattr(machine, "current", lambda: machine.Machine("cuda", (9, 0), (9, 19, 0)))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    function = functools.partial(total, rnnkit.LSTM(4, implementation="cudnn"))
    with pytest.raises(Refusal, match="shard_map"):
        jax.shard_map(function, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())(XS)
