"""One of two processes on loopback, each with two devices: `python train_in_two_processes.py PORT RANK`."""

import sys

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(
    address, 2, int(sys.argv[2]), coordinator_bind_address=address, cluster_detection_method="deactivate"
)

import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rnnkit
from tests.support.helpers import REGULARIZED, assert_close, normal, random_params, with_gradients

rnn = rnnkit.LSTM(4, **REGULARIZED)
params = random_params(rnn, 3)
batch = {
    "xs": normal(0, 8, 6, 3),
    "seq_lengths": np.array([6, 3, 0, 5, 6, 2, 1, 4], np.int32),
    "resets": normal(1, 8, 6) > 1,
    "example_ids": np.arange(8, dtype=np.int32),
}


def run(params, batch):
    return rnn.apply(params, **batch, key=rnnkit.rng.Stream(5, 3).next("dropout"))


expected = with_gradients(run)(params, batch)
mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
rows = NamedSharding(mesh, P("data"))
sharded = jax.tree.map(
    lambda array: jax.make_array_from_callback(array.shape, rows, array.__getitem__), batch
)
assert not sharded["xs"].is_fully_addressable
mapped = jax.shard_map(run, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
for function in (run, mapped):
    # Gloo gives up on a peer that is 30 seconds late, so both processes compile before either runs.
    compiled = with_gradients(function).lower(params, sharded).compile()
    print("compiled", flush=True)
    sys.stdin.readline()
    assert_close(process_allgather(compiled(params, sharded), tiled=True), expected)
assert_close(process_allgather(run(params, sharded), tiled=True), expected[1])
print("agreed", flush=True)
