"""Keeps only the state at the start of each window of time, and recomputes the rest in the backward pass.

A scan of `jax.checkpoint` would do that too, but it copies the inputs, the outputs and their cotangents
into and out of a stack of windows. Here windows are read and written in place.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from rnnkit.backends import windows
from rnnkit.backends.autodiff.custom_rule import with_backward_pass


class Results(NamedTuple):
    state: PyTree
    ys: Array
    history: PyTree
    """Further arrays with a time axis."""


Function = Callable[..., Results]
"""`(weights, state, xs, timed, fixed)`. `xs` and `timed` have a time axis, and the last two no derivative."""


class Sweep(NamedTuple):
    """One pass over the inputs, in one direction."""

    weights: PyTree
    state: PyTree


def run(
    function: Function,
    every: int,
    time_axis: int,
    reverse: Sequence[bool],
    operands: tuple[Sequence[Sweep], PyTree[Array]],
    constants: tuple[PyTree, PyTree],
) -> Results:
    """Runs `function` for each sweep over `xs`. Their states and histories are listed, their `ys` joined."""
    loops = _Loops(jax.jit(function), every, time_axis, tuple(reverse))
    windowed = with_backward_pass(forward=loops.forward, backward=loops.backward, plain=loops.whole)
    return windowed(operands, constants)


@dataclasses.dataclass(frozen=True)
class _Loops:
    function: Function
    every: int
    time_axis: int
    reverse: tuple[bool, ...]

    def whole(self, operands: PyTree, constants: PyTree) -> Results:
        sweeps, xs = operands
        states, ys, histories = zip(*(self.function(*sweep, xs, *constants) for sweep in sweeps), strict=True)
        return Results(list(states), jnp.concatenate(ys, axis=-1), list(histories))

    def forward(self, operands: PyTree, constants: PyTree, *, taped: bool) -> tuple[Results, PyTree]:
        (sweeps, xs), (timed, fixed) = operands, constants
        axis, steps = self.time_axis, jax.tree.leaves(xs)[0].shape[self.time_axis]

        def run_window(weights: PyTree, column: int, start: Array, length: int, carry: PyTree) -> PyTree:
            (state, ys, history), saved = carry
            saved = windows.write(saved, jax.tree.map(lambda a: a[None], state), start // self.every)
            new = self.function(weights, state, *windows.read((xs, timed), start, length, axis), fixed)
            ys = windows.write(ys, new.ys, start, axis, column)
            return Results(new.state, ys, windows.write(history, new.history, start, axis)), saved

        first_xs, first_timed = windows.read((xs, timed), 0, self.every, axis)
        types = jax.eval_shape(self.whole, (sweeps, first_xs), (first_timed, fixed))
        like = jax.tree.leaves(sweeps[0].state)[0]
        ys, blanks = windows.allocate_like((types.ys, types.history), steps, like, axis)
        states, histories, checkpoints = [], [], []
        for index, (sweep, reverse) in enumerate(zip(sweeps, self.reverse, strict=True)):
            body = functools.partial(run_window, sweep.weights, index * ys.shape[-1] // len(sweeps))
            saved = windows.allocate(sweep.state, -(-steps // self.every), after=like)
            carry = Results(sweep.state, ys, blanks[index]), saved
            (state, ys, history), saved = windows.loop(body, carry, steps, self.every, reverse)
            states.append(state)
            histories.append(history)
            checkpoints.append(saved)
        return Results(states, ys, histories), checkpoints if taped else None

    def backward(
        self, operands: PyTree, constants: PyTree, checkpoints: PyTree, d_results: Results
    ) -> PyTree:
        (sweeps, xs), (timed, fixed) = operands, constants
        axis, width = self.time_axis, d_results.ys.shape[-1] // len(sweeps)

        def run_window(index: int, start: Array, length: int, carry: PyTree) -> PyTree:
            (d_weights, d_state), d_xs = carry
            window, now, d_ys, d_history, d_earlier = windows.read(
                (xs, timed, d_results.ys, d_results.history[index], d_xs), start, length, axis
            )
            state = windows.read_step(checkpoints[index], start // self.every)
            _, vjp = jax.vjp(
                lambda *args: self.function(*args, now, fixed), sweeps[index].weights, state, window
            )
            d_ys = lax.slice_in_dim(d_ys, index * width, (index + 1) * width, axis=-1)
            more, d_state, d_window = vjp(Results(d_state, d_ys, d_history))
            d_window = jax.tree.map(jnp.add, d_window, d_earlier) if index else d_window
            d_xs = windows.write(d_xs, d_window, start, axis)
            return Sweep(jax.tree.map(jnp.add, d_weights, more), d_state), d_xs

        # Allocated this late, d_xs can take the place of the outputs.
        steps, d_y = d_results.ys.shape[axis], windows.read_step(d_results.ys, 0, axis)
        d_sweeps, d_xs = [], windows.allocate_like(xs, steps, d_y, axis)
        for index, (sweep, reverse) in enumerate(zip(sweeps, self.reverse, strict=True)):
            carry = Sweep(jax.tree.map(jnp.zeros_like, sweep.weights), d_results.state[index]), d_xs
            body = functools.partial(run_window, index)
            d_sweep, d_xs = windows.loop(body, carry, steps, self.every, not reverse)
            d_sweeps.append(d_sweep)
        return d_sweeps, d_xs
