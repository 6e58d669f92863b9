"""Checks one path on the device that JAX finds, for `python -m benchmarks.hardware`. It needs no pytest.

Usage: check_device.py IMPLEMENTATION CELL DTYPE WIDTH [TUNING]. It prints one line of JSON, or fails.
"""

import dataclasses
import hashlib
import json
import sys

import jax
import numpy as np

import rnnkit
from rnnkit.backends import Refusal, pallas
from tests.support.conformance import check_sums_are_wide, compare
from tests.support.helpers import LAYERS, assert_close, normal, random_params, score

REPEATS = 100
LONG_RUN = 150, 701
# Of each array's largest value. "tf32" is float32 at a GPU's default precision.
TOLERANCES = {"float32": 1e-5, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 6e-2}


def digest(tree):
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))).hexdigest()


def check_long_run(rnn, tolerance):
    """A race between blocks needs many steps to show, and a busy GPU.

    The oracle would take too long, so the reference path stands in. Returns the outputs' largest error.
    """
    batch, steps = LONG_RUN
    args = random_params(rnn, 16), normal(0, batch, steps, 16)
    lengths = np.linspace(0, steps, batch).astype(np.int32)

    def with_gradients(layer):
        def loss(params, xs):
            result = layer.apply(params, xs, seq_lengths=lengths, deterministic=True)
            return score(result), result[1]

        options = rnnkit.compiler_options(deterministic=True)
        return jax.jit(jax.grad(loss, (0, 1), has_aux=True), compiler_options=options)

    ours = with_gradients(rnn)
    result = ours(*args)
    exact = dataclasses.replace(rnn, implementation="reference", dtype=None, precision="highest")
    expected = with_gradients(exact)(*args)
    assert_close(result, expected, tolerance)
    for _ in range(10):
        assert jax.tree.all(jax.tree.map(jax.numpy.array_equal, ours(*args), result)), (
            "a long run did not repeat"
        )
    return float(abs(result[1].astype(np.float32) - expected[1]).max())


def check(implementation, cell, dtype, width):
    numbers = {"float32": {"precision": "highest"}, "tf32": {}}.get(dtype, {"dtype": dtype})
    # Stacking is the same code on every path, and doubles the compilation, which is quick only for cuDNN.
    stacking = {"num_layers": 2, "dropout_rate": 0.2} if implementation == "cudnn" else {}
    rnn = LAYERS[cell](
        int(width),
        bidirectional=True,
        input_dropout_rate=0.2,
        implementation=implementation,
        **stacking,
        **numbers,
    )
    lengths, mask = np.array([17, 0, 7, 12], np.int32), normal(1, 4, 17) < 1
    resets = None if implementation == "cudnn" else normal(2, 4, 17) > 1.5
    options = rnnkit.compiler_options(deterministic=True)
    again = compare(
        cell,
        rnn,
        normal(0, 4, 17, 16),
        mask,
        resets,
        lengths,
        tolerance=TOLERANCES[dtype],
        compiler_options=options,
    )
    digests = {digest(again()) for _ in range(REPEATS)}
    assert len(digests) == 1, f"{REPEATS} repeats gave {len(digests)} different results"
    if implementation == "pallas":
        error = check_long_run(dataclasses.replace(rnn, bidirectional=False), TOLERANCES[dtype])
        return {"digest": digests.pop(), "error of a long run": error}
    if "dtype" in numbers:
        check_sums_are_wide(dtype, implementation)
    return {"digest": digests.pop()}


if __name__ == "__main__":
    try:
        with pallas.tuned(**dict.fromkeys(sys.argv[5:], True)):
            print(json.dumps(check(*sys.argv[1:5])))
    except Refusal as refusal:
        print(json.dumps({"refused": refusal.args[1]}))
