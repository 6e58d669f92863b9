import functools

import jax
import jax.numpy as jnp
import numpy as np

import rnnkit

LAYERS = {
    "lstm": rnnkit.LSTM,
    "gru": rnnkit.GRU,
    "gru_before": functools.partial(rnnkit.GRU, reset_after=False),
    "tanh": rnnkit.Elman,
    "relu": functools.partial(rnnkit.Elman, activation="relu"),
}
REGULARIZED = {
    "num_layers": 2,
    "input_dropout_rate": 0.2,
    "dropout_rate": 0.3,
    "recurrent_dropout_rate": 0.25,
    "weight_dropout_rate": 0.2,
    "zoneout_rate": 0.15,
}
KEY = jax.random.key(7)
ONES = np.ones((2, 5, 32), np.float32)
SHOW = {
    "activation": "relu",
    "input_dropout_rate": 0.5,
    "kernel_init": lambda key, shape, dtype: jnp.eye(*shape),
    "recurrent_kernel_init": jax.nn.initializers.zeros,
}
"""Options of an Elman layer whose outputs on `ONES` are its mask."""


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def random_like(tree, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)

    def draw(leaf):
        imaginary = 1j * rng.normal(size=leaf.shape) if leaf.dtype.kind == "c" else 0
        return np.asarray(scale * (rng.normal(size=leaf.shape) + imaginary)).astype(leaf.dtype)

    return jax.tree.map(draw, tree)


def random_params(rnn, in_features, seed=0):
    """No parameter is zero, so that a dropped or misplaced bias shows."""
    shapes = jax.eval_shape(lambda: rnn.init(KEY, in_features))
    return random_like(shapes, seed, scale=0.7 / np.sqrt(rnn.cells[0].features))


def parts(carry):
    """`{"h": ..., "c": ...}`, stacked."""
    return {name: getattr(carry, name) for name in carry.states[0]}


def random_parts(rnn, batch_shape, seed=1, like=None):
    state = random_like(jax.eval_shape(lambda: parts(rnn.initialize_carry(batch_shape, like=like))), seed)
    return {
        name: 1 + abs(part) if name == "n" else part for name, part in state.items()
    }  # sLSTM divides by n.


def score(result):
    """A scalar to which every output and final state matters differently."""
    carry, ys = result
    return jnp.sin(ys.astype(jax.tree.leaves(carry)[0].real.dtype) + 0.3).sum() + sum(
        jnp.cos(a).real.sum() for a in jax.tree.leaves(carry.states)
    )


def with_gradients(run, argnums=0):
    """A jitted function that returns the gradients of `run`'s score, and its result."""
    return jax.jit(jax.grad(lambda *args: (score((result := run(*args))[:2]), result), argnums, has_aux=True))


def assert_close(actual, expected, tolerance=1e-5):
    """Leaf by leaf, the largest error is within `tolerance` of the largest expected value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        a, e = (np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64) for x in (a, e))
        bound = tolerance * np.abs(e).max(initial=0)
        assert a.shape == e.shape, jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, e, 0, bound, equal_nan=False, err_msg=jax.tree_util.keystr(path))


def assert_equal(actual, expected):
    assert_close(actual, expected, tolerance=0)


def identity_params(rnn, features):
    """For a ReLU Elman stack: each layer passes positive inputs through, so outputs show the masks."""
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), random_params(rnn, features))
    for layer in params.values():
        for weights in layer.values():
            weights["kernel"] = np.eye(*weights["kernel"].shape, dtype=np.float32)
    return params
