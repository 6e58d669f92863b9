"""Every path against the NumPy oracle: outputs, final states and all gradients."""

import jax
import numpy as np
import oracle
import pytest
from helpers import LAYERS, assert_close, normal, parts, random_like, random_params, random_parts


def compare(cell, rnn, xs, mask, resets, lengths, *, every_entry=False, tolerance=1e-5):
    batch, steps, features = xs.shape
    args = {
        "params": random_params(rnn, features),
        "xs": xs,
        "state": random_parts(rnn, (batch,), 1),
        "reset_to": random_parts(rnn, (batch,), 2),
    }

    def ours(args):
        carry, ys = rnn.apply(
            args["params"],
            args["xs"],
            initial_carry=rnn.initialize_carry((batch,), **args["state"]),
            reset_to=rnn.initialize_carry((batch,), **args["reset_to"]),
            mask=mask,
            resets=resets,
            seq_lengths=lengths,
        )
        return parts(carry), ys

    within = np.arange(steps) < (np.full(batch, steps) if lengths is None else lengths)[:, None]
    real = within if mask is None else within & mask
    cuts = np.zeros_like(within) if resets is None else within & resets

    def theirs(args):
        return oracle.run(cell, **args, mask=real, resets=cuts, reverse=rnn.reverse)

    @jax.jit
    def with_gradients(args, weights):
        result, pull = jax.vjp(ours, args)
        return result, pull(weights)[0]

    weights = random_like(jax.eval_shape(ours, args), 3)
    result, gradients = with_gradients(args, weights)
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda a: a.astype(np.float64), args))
    assert_close(result, theirs(tree.unflatten(leaves)), tolerance)

    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):

        def loss(leaf, index=index):
            outputs = theirs(tree.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]]))
            return sum(jax.tree.leaves(jax.tree.map(lambda a, w: (a * w).sum(), outputs, weights))) + 0j

        leaf, gradient = leaves[index], np.asarray(gradient, np.float64)
        if every_entry:
            slopes = [oracle.slope(loss, leaf, unit.reshape(leaf.shape)) for unit in np.eye(leaf.size)]
            assert_close({str(path): gradient.ravel()}, {str(path): np.array(slopes)}, tolerance)
        else:
            direction = normal(index, *leaf.shape, dtype=np.float64)
            error = abs((gradient * direction).sum() - oracle.slope(loss, leaf, direction))
            assert error <= tolerance * np.linalg.norm(gradient), path


@pytest.mark.parametrize("cell", LAYERS)
def test_every_entry_of_every_gradient(cell, implementation):
    rnn = LAYERS[cell](3, num_layers=2, bidirectional=True, implementation=implementation)
    mask = np.array([[1, 1, 0, 1, 1], [0, 1, 1, 1, 1]], bool)
    resets = np.array([[1, 0, 1, 0, 0], [0, 0, 1, 0, 1]], bool)
    compare(cell, rnn, normal(0, 2, 5, 2), mask, resets, np.array([5, 4]), every_entry=True)


@pytest.mark.parametrize("cell", LAYERS)
def test_dense_sequences(cell, implementation):
    rnn = LAYERS[cell](5, implementation=implementation)
    compare(cell, rnn, normal(0, 3, 6, 4), None, None, None, every_entry=True)


@pytest.mark.parametrize("seed", range(15))
def test_generated_options(seed):
    rng = np.random.default_rng(seed)
    cell = list(LAYERS)[seed % len(LAYERS)]
    batch, steps, features, width = (int(n) for n in rng.integers([1, 2, 1, 1], [5, 12, 6, 7]))
    direction = [{}, {"reverse": True}, {"bidirectional": True}][seed % 3]
    rnn = LAYERS[cell](width, num_layers=int(rng.integers(1, 4)), use_bias=rng.random() < 0.7, **direction)
    mask, resets = (rng.random((batch, steps)) < p if rng.random() < 0.6 else None for p in (0.7, 0.25))
    lengths = rng.integers(0, steps + 1, batch) if rng.random() < 0.6 else None
    compare(cell, rnn, normal(seed, batch, steps, features), mask, resets, lengths)


@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_before"])
@pytest.mark.parametrize("steps", [64, 67])
def test_sequences_of_several_windows(cell, steps):
    """The tuned path cuts 64 steps of 8 rows evenly, and 67 with a rest."""
    rng = np.random.default_rng(steps)
    mask, resets = rng.random((8, steps)) < 0.9, rng.random((8, steps)) < 0.05
    compare(cell, LAYERS[cell](4, bidirectional=True), normal(0, 8, steps, 3), mask, resets, None)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.usefixtures("x64")
def test_float64(cell, implementation):
    rnn = LAYERS[cell](4, num_layers=2, param_dtype=np.float64, implementation=implementation)
    compare(cell, rnn, normal(0, 2, 6, 3, dtype=np.float64), None, None, np.array([6, 3]), tolerance=1e-12)
