"""Checks one path on the device that JAX finds, for `python -m benchmarks.hardware`. It needs no pytest.

Usage: check_device.py IMPLEMENTATION CELL DTYPE WIDTH. It prints one line of JSON, or fails.
"""

import hashlib
import json
import sys

import jax
import numpy as np
from conformance import check_sums_are_wide, compare
from helpers import LAYERS, normal

import rnnkit
from rnnkit.backends import Refusal

REPEATS = 100
# Of each array's largest value. "tf32" is float32 at a GPU's default precision.
TOLERANCES = {"float32": 1e-5, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 6e-2}


def digest(tree):
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))).hexdigest()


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
    if "dtype" in numbers:
        check_sums_are_wide(dtype, implementation)
    return {"digest": digests.pop()}


if __name__ == "__main__":
    try:
        print(json.dumps(check(*sys.argv[1:])))
    except Refusal as refusal:
        print(json.dumps({"refused": refusal.args[1]}))
