"""One ragged batch, and the comparison that every framework's results go through."""

import dataclasses
import functools

import jax
import numpy as np

import rnnkit
from tests.support.helpers import normal, parts

BATCH, STEPS, IN, WIDTH = 4, 6, 3, 5
XS = normal(0, BATCH, STEPS, IN)
LENGTHS = np.array([4, 6, 1, 3], np.int32)
REAL = np.arange(STEPS) < LENGTHS[:, None]


def run(rnn, params, state=None, xs=XS, lengths=LENGTHS):
    """Returns `({"h": ..., "c": ...}, ys)`, from a state of that form.

    Conversion is the subject here, so this takes the path that compiles fastest, as one program.
    """
    lengths = np.full(len(xs), xs.shape[1], np.int32) if lengths is None else lengths
    return _run(dataclasses.replace(rnn, implementation="reference"), params, state or {}, xs, lengths)


@functools.partial(jax.jit, static_argnums=0)
def _run(rnn, params, state, xs, lengths):
    carry = rnn.initialize_carry(len(xs), **state)
    carry, ys = rnn.apply(params, xs, seq_lengths=lengths, initial_carry=carry, deterministic=True)
    return parts(carry), ys


def serve(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def real_steps(ys):
    """Outputs with 0 in the padding, where other frameworks leave other things."""
    return np.where(REAL[..., None], np.asarray(ys), 0)


def dtypes(params):
    return {leaf.dtype.name for leaf in jax.tree.leaves(params)}


def random_layer(seed, cells, directions):
    """A layer of random sizes and options, and the width of its input."""
    rng = np.random.default_rng(seed)
    make = cells[seed % len(cells)]
    options = {"num_layers": int(rng.integers(1, 4)), "use_bias": bool(rng.integers(4))}
    options |= directions[seed // len(cells) % len(directions)]
    return make(int(rng.integers(2, 7)), **options), int(rng.integers(1, 6))


class OwnCell(rnnkit.GRUCell):
    def update(self, state, inputs, vectors, ops):
        return {"h": -super().update(state, inputs, vectors, ops)["h"]}
