"""Compares a layer with the NumPy oracle: outputs, final states and all gradients. It needs no pytest."""

import functools

import jax
import numpy as np

import rnnkit
from tests.support import oracle
from tests.support.helpers import KEY, assert_close, normal, parts, random_like, random_params, random_parts


def halves(state):
    """A state as the oracle holds it."""
    imaginary = {f"{name}.imag": part.imag for name, part in state.items() if np.iscomplexobj(part)}
    return {name: part.real for name, part in state.items()} | imaginary


def whole(state):
    return {
        name: part + 1j * state[f"{name}.imag"] if f"{name}.imag" in state else part
        for name, part in state.items()
        if "." not in name
    }


def compare(
    cell,
    rnn,
    xs,
    mask,
    resets,
    lengths,
    *,
    every_entry=False,
    tolerance=1e-5,
    compiler_options=None,
    deterministic=False,
    return_states=False,
):
    """Returns a function that computes the checked arrays again."""
    batch, steps, *_, features = xs.shape
    sides = rnn.cell.side_features()
    args = {
        "params": random_params(rnn, features),
        "xs": xs,
        "state": halves(random_parts(rnn, (batch,), 1, xs)),
        "reset_to": halves(random_parts(rnn, (batch,), 2, xs)),
        "sides": [normal(4 + seed, batch, steps, width) for seed, width in enumerate(sides.values())],
    }

    def ours(args):
        carry, ys, *history = rnn.apply(
            args["params"],
            args["xs"],
            initial_carry=rnn.initialize_carry((batch,), **whole(args["state"])),
            reset_to=rnn.initialize_carry((batch,), **whole(args["reset_to"])),
            side_inputs=dict(zip(sides, args["sides"], strict=True)),
            mask=mask,
            resets=resets,
            key=KEY,
            seq_lengths=lengths,
            deterministic=deterministic,
            return_states=return_states,
        )
        return halves(parts(carry)), ys, *(halves(parts(states)) for states in history)

    within = np.arange(steps) < (np.full(batch, steps) if lengths is None else lengths)[:, None]
    real = within if mask is None else within & mask
    cuts = np.zeros_like(within) if resets is None else within & resets

    key = None if deterministic else np.asarray(jax.random.key_data(KEY))
    options = oracle.Options(key, *(getattr(rnn, name) for name in oracle.Options._fields[1:]))

    def theirs(args):
        return oracle.run(cell, **args, mask=real, resets=cuts, options=options)[: 2 + return_states]

    @functools.partial(jax.jit, compiler_options=compiler_options)
    def with_gradients(args, weights):
        result, pull = jax.vjp(ours, args)
        return result, pull(weights)[0]

    weights = random_like(jax.eval_shape(ours, args), 3)
    wide = jax.tree.map(lambda a: a.astype(np.float64), weights)
    result, gradients = with_gradients(args, weights)
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda a: a.astype(np.float64), args))
    assert_close(result, theirs(tree.unflatten(leaves)), tolerance)

    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):

        def loss(leaf, index=index):
            outputs = theirs(tree.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]]))
            return sum(jax.tree.leaves(jax.tree.map(lambda a, w: (a * w).sum(), outputs, wide))) + 0j

        leaf, gradient = leaves[index], np.asarray(gradient, np.float64)
        if every_entry:
            slopes = [oracle.slope(loss, leaf, unit.reshape(leaf.shape)) for unit in np.eye(leaf.size)]
            assert_close({str(path): gradient.ravel()}, {str(path): np.array(slopes)}, tolerance)
        else:
            direction = normal(index, *leaf.shape, dtype=np.float64)
            error = abs((gradient * direction).sum() - oracle.slope(loss, leaf, direction))
            assert error <= tolerance * np.linalg.norm(gradient), path
    return functools.partial(with_gradients, args, weights)


def check_sums_are_wide(half, implementation):
    """4,099 is no bfloat16 or float16 number, and 1.0001 is 1 in both."""
    rnn = rnnkit.Elman(1, activation="relu", use_bias=False, dtype=half, implementation=implementation)
    weights = {"kernel": np.full((4099, 1), 1.0001, "f"), "recurrent_kernel": np.zeros((1, 1), "f")}
    carry, _ = rnn.apply({"layer_0": {"forward": weights}}, np.full((2, 4099), 1.0001, "f"))
    assert carry.h.item() == 4099, carry.h
