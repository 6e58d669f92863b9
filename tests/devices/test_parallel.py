"""Data-parallel and model-sharded training with every regulariser."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import rnnkit
from tests.support.helpers import KEY, REGULARIZED, assert_close, normal, random_params, with_gradients

BATCH = {
    "xs": normal(0, 4, 6, 4),
    "seq_lengths": np.array([6, 3, 0, 5], np.int32),
    "resets": normal(1, 4, 6) > 1,
    "example_ids": np.arange(4, dtype=np.int32),
}
ONE_LAYER = {"num_layers": 1, "dropout_rate": 0}
RNN = rnnkit.LSTM(4, checkpoint_every=3, truncate_every=4, peepholes=True, **REGULARIZED | ONE_LAYER)
PARAMS = random_params(RNN, 4)
COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"


def run(params, batch):
    return RNN.apply(params, **batch, key=KEY, return_states=True)


@pytest.fixture(scope="module")
def expected():
    return with_gradients(run)(PARAMS, BATCH)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_data_parallel_forward_pass_has_no_collective(how, expected):
    with jax.set_mesh(
        jax.make_mesh((4,), ("data",), (AxisType.Auto if how == "auto" else AxisType.Explicit,))
    ):
        mapped = jax.shard_map(run, in_specs=(P(), P("data")), out_specs=P("data"))
        arguments = jax.device_put(PARAMS, P()), jax.device_put(BATCH, P("data"))
        compiled = jax.jit(mapped if how == "shard_map" else run).lower(*arguments).compile()
        assert_close(compiled(*arguments), expected[1])
    assert not [name for name in COLLECTIVES if name in compiled.as_text()]


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map over the data"])
def test_weights_sharded_over_a_model_axis(how, expected):
    axis_type = AxisType.Auto if how == "auto" else AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        params = jax.tree.map(lambda w: jax.device_put(w, P(*[None] * (w.ndim - 1), "model")), PARAMS)
        mapped = jax.shard_map(run, in_specs=(P(), P("data")), out_specs=P("data"), axis_names={"data"})
        actual = with_gradients(mapped if "shard_map" in how else run)(
            params, jax.device_put(BATCH, P("data"))
        )
    assert_close(actual, expected)
    assert actual[0]["layer_0"]["forward"]["recurrent_kernel"].sharding.shard_shape((4, 16)) == (4, 8)


@pytest.mark.slow
def test_two_processes_agree_with_one_device():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = pathlib.Path(__file__).parents[1] / "support" / "train_in_two_processes.py"
    command = sys.executable, script.with_name("example_process.py"), script, str(port)
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["PYTHONPATH"] = str(script.parents[2])
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "bufsize": 1,
        "env": environment,
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "01":
            processes.append(stack.enter_context(subprocess.Popen([*command, rank], **pipes)))
            stack.callback(processes[-1].kill)
        for stage in ("compiled\n", "compiled\n", "agreed\n"):
            assert all(stage in process.stdout for process in processes)
            for process in processes if stage != "agreed\n" else ():
                print(file=process.stdin)
