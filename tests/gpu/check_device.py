"""Checks one path on the device that JAX finds, for `python -m benchmarks.hardware`. It needs no pytest.

Usage: check_device.py IMPLEMENTATION CELL DTYPE WIDTH [TUNING or LAYOUT]. It prints a line of JSON, or fails.
"""

import dataclasses
import functools
import hashlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import rnnkit
from rnnkit.backends import Refusal, pallas
from tests.support.conformance import check_sums_are_wide, compare
from tests.support.helpers import LAYERS, assert_close, normal, random_params, score

REPEATS = 100
LONG_RUN = 150, 701
LAYOUTS = "time_major", "transposed"
OPTIONS = rnnkit.compiler_options(deterministic=True)
# Of each array's largest value. "tf32" is float32 at a GPU's default precision.
TOLERANCES = {"float32": 1e-5, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 6e-2}


def digest(tree):
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))).hexdigest()


def layer(implementation, cell, dtype, width):
    numbers = {"float32": {"precision": "highest"}, "tf32": {}}.get(dtype, {"dtype": dtype})
    # Stacking is the same code on every path, and doubles the compilation, which is quick only for cuDNN.
    stacking = {"num_layers": 2, "dropout_rate": 0.2} if implementation == "cudnn" else {}
    options = {"bidirectional": True, "input_dropout_rate": 0.2, "implementation": implementation}
    return LAYERS[cell](int(width), **options, **stacking, **numbers)


def exact(rnn):
    return dataclasses.replace(rnn, implementation="reference", dtype=None, precision="highest")


def compare_with_oracle(cell, rnn, tolerance):
    """Returns a function that computes the checked values and gradients again."""
    lengths, mask = np.array([17, 0, 7, 12], np.int32), normal(1, 4, 17) < 1
    resets = None if rnn.implementation == "cudnn" else normal(2, 4, 17) > 1.5
    xs = normal(0, 4, 17, 16)
    return compare(cell, rnn, xs, mask, resets, lengths, tolerance=tolerance, compiler_options=OPTIONS)


def long_run(rnn):
    """A function that computes gradients and outputs. A race between blocks needs many steps to show."""
    batch, steps = LONG_RUN
    rnn = dataclasses.replace(rnn, bidirectional=False)
    lengths = np.linspace(0, steps, batch).astype(np.int32)

    def loss(params, xs):
        result = rnn.apply(params, xs, seq_lengths=lengths, deterministic=True)
        return score(result), result[1]

    function = jax.jit(jax.grad(loss, (0, 1), has_aux=True), compiler_options=OPTIONS)
    return functools.partial(function, random_params(rnn, 16), normal(0, batch, steps, 16))


def run_in_layout(rnn, layout):
    """The outputs, and two gradients from one pullback, with time first or between transposes.

    The input is dense, so that nothing stands between a transpose and the back end's call.
    """

    def outputs(params, xs):
        if layout == "time_major":
            carry, ys = rnn.apply(params, xs, time_major=True, deterministic=True)
            return carry.h, ys
        carry, ys = rnn.apply(params, xs.T, deterministic=True)
        return carry.h.T, ys.swapaxes(1, 2)

    def with_gradients(params, xs):
        results, pullback = jax.vjp(outputs, params, xs)
        return results, [pullback(jax.tree.map(cotangent, results)) for cotangent in (jnp.cos, jnp.sin)]

    xs = normal(0, 17, 4, 16) if layout == "time_major" else normal(0, 16, 17, 4)
    return jax.jit(with_gradients, compiler_options=OPTIONS)(random_params(rnn, 16), xs)


def check(implementation, cell, dtype, width, layout=None):
    rnn, tolerance = layer(implementation, cell, dtype, width), TOLERANCES[dtype]
    if layout:
        result = run_in_layout(rnn, layout)
        assert_close(result, run_in_layout(exact(rnn), layout), tolerance)
        return {"digest": digest(result)}
    again = compare_with_oracle(cell, rnn, tolerance)
    digests = {digest(again()) for _ in range(REPEATS)}
    assert len(digests) == 1, f"{REPEATS} repeats gave {len(digests)} different results"
    if implementation == "pallas":  # The oracle would take too long, so the reference path stands in.
        ours = long_run(rnn)
        result, expected = ours(), long_run(exact(rnn))()
        assert_close(result, expected, tolerance)
        for _ in range(10):
            assert jax.tree.all(jax.tree.map(jnp.array_equal, ours(), result)), "a long run did not repeat"
        error = float(abs(result[1].astype(np.float32) - expected[1]).max())
        return {"digest": digests.pop(), "error of a long run": error}
    if rnn.dtype is not None:
        check_sums_are_wide(dtype, implementation)
    return {"digest": digests.pop()}


if __name__ == "__main__":
    case, extras = sys.argv[1:5], sys.argv[5:]
    try:
        with pallas.tuned(**{name: True for name in extras if name not in LAYOUTS}):
            print(json.dumps(check(*case, *(name for name in extras if name in LAYOUTS))))
    except Refusal as refusal:
        print(json.dumps({"refused": refusal.args[1]}))
