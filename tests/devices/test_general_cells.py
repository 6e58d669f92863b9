"""The parallel path, `linear_scan` and a convolution, with the batch split over devices."""

import jax
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import assert_close, normal, random_params


def layer(rnn):
    params = random_params(rnn, 3)
    return lambda xs, resets: rnn.apply(params, xs, resets=resets)[1]


def scan(xs, resets):
    return rnnkit.linear_scan(np.float32([0.5, -1, 0]), xs, xs[:, 0], resets=resets)[1]


@pytest.mark.parametrize(
    ("run", "shape"),
    [
        (layer(rnnkit.LRU(2, implementation="parallel")), ()),
        (scan, ()),
        (layer(rnnkit.ConvLSTM(2, (3,))), (4,)),
    ],
    ids=["parallel", "linear_scan", "convolution"],
)
def test_a_split_batch_gives_the_same_gradients(run, shape):
    def gradient(run):
        return jax.jit(jax.grad(lambda xs, resets: (run(xs, resets) ** 2).sum()))

    arguments, spec = (normal(0, 2, 3, *shape, 3), np.eye(2, 3, 1, bool)), jax.P("rows")
    expected = gradient(run)(*arguments)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        for split in run, jax.shard_map(run, in_specs=spec, out_specs=spec):
            assert_close(gradient(split)(*jax.device_put(arguments, spec)), expected)
