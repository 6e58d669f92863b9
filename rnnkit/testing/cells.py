"""Checks a user's own cell."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from rnnkit.backends import Refusal
from rnnkit.carry import Carry
from rnnkit.cells import Cell
from rnnkit.layers.rnn import RNN
from rnnkit.testing import invariance
from rnnkit.testing.comparison import compare

_NUDGE = 1e-6


def assert_valid_cell(cell: Cell, *, in_features: int = 3, seed: int = 0) -> None:
    """Checks a cell in float64, on random weights and inputs with padding and resets. Use a small one.

    Values and gradients are finite and equal on the tuned and reference paths, gradients match finite
    differences, rows are independent, and single steps agree with the whole sequence. If the native kernels
    can run the cell, they are compared with the reference path too, in float32.
    """
    rng = np.random.default_rng(seed)

    def noise(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), tree)

    def layer(implementation: str | None = None) -> RNN:
        return RNN(cell, param_dtype=np.float64, implementation=implementation)

    def run(params: PyTree, inputs: PyTree, implementation: str | None = None) -> tuple[Carry, Array]:
        return layer(implementation).apply(params, **inputs)

    def loss(arguments: PyTree, implementation: str | None) -> Array:
        carry, ys = run(arguments["params"], inputs | {"xs": arguments["xs"]}, implementation)
        return sum((jnp.sin(leaf + 1).sum() for leaf in jax.tree.leaves(carry.states)), jnp.sin(ys + 1).sum())

    @functools.cache
    def derivatives(implementation: str | None) -> dict[str, PyTree]:
        value, gradients = jax.jit(jax.value_and_grad(loss), static_argnums=1)(arguments, implementation)
        # A gradient that is truly 0 comes out as rounding noise, on which no two paths agree.
        return {
            "loss": value,
            "gradients": jax.tree.map(lambda g: jnp.where(abs(g) < 1e-12, 0, g), gradients),
        }

    with jax.enable_x64():
        initial = layer().init(jax.random.key(seed), in_features)
        params = jax.tree.map(lambda weight, more: weight + 0.1 * more, initial, noise(initial))
        mask = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
        inputs = {"xs": rng.normal(size=(4, 5, in_features)), "mask": mask, "resets": np.eye(4, 5, 2, bool)}
        arguments = {"params": params, "xs": inputs["xs"]}

        for path, leaf in jax.tree.leaves_with_path(derivatives("reference")):
            if not np.isfinite(leaf).all():
                raise AssertionError(f"result{jax.tree_util.keystr(path)} is not finite")
        invariance.assert_same_across_implementations(derivatives, implementations=["xla"], tolerance=1e-8)

        direction = noise(arguments)
        ahead, behind = (
            loss(
                jax.tree.map(lambda value, d, size=size: value + size * d, arguments, direction), "reference"
            )
            for size in (_NUDGE, -_NUDGE)
        )
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, derivatives("reference")["gradients"], direction)))
        compare({"slope": slope}, {"slope": (ahead - behind) / (2 * _NUDGE)}, "from finite differences", 1e-4)

        invariance.assert_same_in_microbatches(lambda rows, _: run(params, rows), inputs, sizes=[1])
        alone = run(params, jax.tree.map(lambda array: array[0], inputs))
        compare(alone, jax.tree.map(lambda array: array[0], run(params, inputs)), "with no batch axis", None)
        invariance.assert_same_in_chunks(
            lambda carry, chunk: run(params, chunk | {"initial_carry": carry}),
            layer().initialize_carry(len(mask)),
            inputs,
            sizes=[1],
        )

    narrow, results = jax.tree.map(lambda array: np.asarray(array, np.float32), arguments), {}
    with contextlib.suppress(Refusal):
        for name in ("native", "reference"):
            value, gradients = jax.jit(jax.value_and_grad(loss), static_argnums=1)(narrow, name)
            # They share one scale, because a gradient that is truly 0 comes out as rounding noise.
            results[name] = {"loss": value, "gradients": ravel_pytree(gradients)[0]}
        compare(results["native"], results["reference"], "with implementation='native'", 1e-4)
