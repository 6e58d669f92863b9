"""Checks a user's own cell."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from rnnkit.backends import Refusal
from rnnkit.cells import Cell
from rnnkit.layers.rnn import RNN
from rnnkit.testing import invariance
from rnnkit.testing.comparison import compare, to_host

_NUDGE = 1e-6
_MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
_FLAGS: dict[str, Any] = {"mask": _MASK, "resets": np.eye(4, 5, 2, bool)}


def assert_valid_cell(cell: Cell, *, in_features: int | None = None, seed: int = 0) -> None:
    """Checks a cell in float64, on random weights and inputs with padding and resets. Use a small one.

    Values and gradients are finite and equal on the tuned and reference paths, gradients match finite
    differences, rows are independent, and `step` agrees with the whole sequence. The paths also agree in
    reverse with checkpointing, and with what the cell admits of stacking and dropout. If the cell can run
    parallel in time, or in float32 on the native kernels, those are compared with the reference path too.

    Args:
        cell: Any cell. Its side inputs are drawn from 0 to 1, and gradients by them are checked too.
        in_features: By default 3, or the cell's `features` if none of its weights depends on this.
        seed: For the weights and the inputs.
    """
    rng, rnn = np.random.default_rng(seed), RNN(cell, param_dtype=np.float64)
    if in_features is None:
        in_features = cell.features if _shapes(cell, 1) == _shapes(cell, 2) else 3

    def noise(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), tree)

    def with_params(rnn: RNN) -> PyTree:
        initial = rnn.init(jax.random.key(seed), in_features)
        return inputs | {"params": jax.tree.map(lambda w, more: w + 0.1 * more, initial, noise(initial))}

    with jax.enable_x64():
        inputs = {
            "xs": rng.normal(size=(*_MASK.shape, *range(3, 3 + cell.spatial_axes()), in_features)),
            "side_inputs": {name: rng.random((*_MASK.shape, n)) for name, n in cell.side_features().items()},
        }
        arguments = with_params(rnn)
        expected = _derivatives(rnn, arguments, "reference")
        for path, leaf in jax.tree.leaves_with_path(expected):
            if not np.isfinite(leaf).all():
                raise AssertionError(f"result{jax.tree_util.keystr(path)} is not finite")
        for name in ("xla", "parallel"):
            with contextlib.suppress(Refusal):
                compare(_derivatives(rnn, arguments, name), expected, f"with implementation={name!r}", 1e-8)

        direction = noise(arguments)
        ahead, behind = (
            _loss(jax.tree.map(lambda value, d, size=size: value + size * d, arguments, direction), rnn)
            for size in (_NUDGE, -_NUDGE)
        )
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, expected["gradients"], direction)))
        compare({"slope": slope}, {"slope": (ahead - behind) / (2 * _NUDGE)}, "from finite differences", 1e-4)
        _check_rows_and_steps(rnn, arguments["params"], inputs | _FLAGS)

        stack = _with_options(rnn, inputs)
        deep = with_params(stack)
        actual = _derivatives(dataclasses.replace(stack, checkpoint_every=1), deep, "xla")
        compare(actual, _derivatives(stack, deep, "reference"), "with dropout and checkpointing", 1e-8)

    with contextlib.suppress(Refusal):
        narrow = jax.tree.map(lambda array: np.asarray(array, np.float32), arguments)
        # The gradients share one scale, because one that is truly 0 comes out as rounding noise.
        native, plain = (
            found | {"gradients": ravel_pytree(found["gradients"])[0]}
            for found in (_derivatives(rnn, narrow, name) for name in ("native", "reference"))
        )
        compare(native, plain, "with implementation='native'", 1e-4)


def _shapes(cell: Cell, in_features: int) -> list[tuple[int, ...]]:
    return [weight.shape for weight in cell.weights(in_features).values()]


def _loss(arguments: PyTree, rnn: RNN) -> Array:
    carry, ys = rnn.apply(**arguments, **_FLAGS, key=jax.random.key(0))
    parts = [half for leaf in jax.tree.leaves(carry.states) for half in (leaf.real, leaf.imag)]
    return sum((jnp.sin(part + 1).sum() for part in parts), jnp.sin(ys + 1).sum())


def _derivatives(rnn: RNN, arguments: PyTree, implementation: str) -> dict[str, PyTree]:
    rnn = dataclasses.replace(rnn, implementation=implementation)
    value, gradients = to_host(jax.jit(jax.value_and_grad(_loss), static_argnums=1)(arguments, rnn))
    # A gradient that is truly 0 comes out as rounding noise, on which no two paths agree.
    return {"loss": value, "gradients": jax.tree.map(lambda g: np.where(abs(g) < 1e-12, 0, g), gradients)}


def _check_rows_and_steps(rnn: RNN, params: PyTree, inputs: PyTree) -> None:
    whole = rnn.apply(params, **inputs)
    invariance.assert_same_in_microbatches(lambda rows, _: rnn.apply(params, **rows), inputs, sizes=[1])
    first_row, expected = jax.tree.map(lambda array: array[0], (inputs, whole))
    compare(rnn.apply(params, **first_row), expected, "with no batch axis", None)
    carry, ys = rnn.initialize_carry(len(_MASK), like=inputs["xs"]), []
    for time in range(_MASK.shape[1]):
        now = jax.tree.map(lambda array, time=time: array[:, time], inputs)
        carry, y = rnn.step(params, carry, now.pop("xs"), reset=now.pop("resets"), **now)
        ys.append(y)
    compare((carry, np.stack(ys, axis=1)), whole, "step by step", None)


def _with_options(rnn: RNN, inputs: PyTree) -> RNN:
    """Adds each option that the cell admits. One with inputs of a fixed width cannot follow itself, say."""

    def trace(rnn: RNN) -> Array:
        return _loss(inputs | {"params": rnn.init(jax.random.key(0), inputs["xs"].shape[-1])}, rnn)

    rnn = dataclasses.replace(rnn, reverse=True, input_dropout_rate=0.2, implementation="reference")
    options: list[Any] = [{"recurrent_dropout_rate": 0.2}, {"weight_dropout_rate": 0.2}, {"num_layers": 2}]
    for option in options:
        with contextlib.suppress(TypeError, ValueError):
            jax.eval_shape(functools.partial(trace, candidate := dataclasses.replace(rnn, **option)))
            rnn = candidate
    return rnn
