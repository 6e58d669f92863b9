"""Times the recurrent work of PPO against a GRU that is scanned by hand in Flax, as RL code has it."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rnnkit
from benchmarks import timing
from benchmarks.other_libraries import FLAX_UNROLLS
from benchmarks.workloads import KEY, Compiled, Shape, random_weights

EXAMPLE_SHAPE, EPOCHS, MINIBATCHES = "64,32,64,64", 4, 2
"""The defaults of examples/ppo.py. B is the number of environments."""

Recurrence = Callable[[Any, Array, Array, Array], Array]
"""Time-major outputs from the parameters, the first `h`, the inputs and the resets."""


class ResettingGRUCell(nn.Module):
    @nn.compact
    def __call__(self, h: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        x, reset = inputs
        return nn.GRUCell(h.shape[-1])(jnp.where(reset[:, None], 0, h), x)


def scanned_by_hand(unroll: int, params: Any, h: Array, xs: Array, resets: Array) -> Array:
    scanned = nn.scan(
        ResettingGRUCell, variable_broadcast="params", split_rngs={"params": False}, unroll=unroll
    )
    outputs: Any = scanned().apply({"params": {"GRUCell_0": params}}, h, (xs, resets))
    return outputs[1]


def by_steps(params: Any, h: Array, xs: Array, resets: Array) -> Array:
    gru = rnnkit.GRU(h.shape[-1])

    def step(carry: rnnkit.Carry, inputs: tuple[Array, Array]) -> tuple[rnnkit.Carry, Array]:
        return gru.step(params, carry, inputs[0], reset=inputs[1])

    return jax.lax.scan(step, gru.initialize_carry(len(h), h=h[None]), (xs, resets))[1]


def at_once(params: Any, h: Array, xs: Array, resets: Array) -> Array:
    gru = rnnkit.GRU(h.shape[-1])
    carry = gru.initialize_carry(len(h), h=h[None])
    return gru.apply(params, xs, initial_carry=carry, resets=resets, time_major=True)[1]


def table(shapes: list[Shape], rounds: int) -> Iterator[list[str]]:
    """Each ratio is Flax's time, at its best unrolling, over ours.

    An iteration is one rollout, and then one gradient for each minibatch of each epoch.
    """
    yield ["Seeds", "T, B, in, H", "Our iteration, ms", "Rollout", "Gradient", "Iteration"]
    for shape in shapes:
        minibatch = shape._replace(batch=max(1, shape.batch // MINIBATCHES))
        for seeds in (1, 8):
            rollout, gradient = _race(shape, seeds, False, rounds), _race(minibatch, seeds, True, rounds)
            iteration = rollout + EPOCHS * MINIBATCHES * gradient
            ratios = [timing.ratio(flax, ours) for ours, flax in (rollout, gradient, iteration)]
            yield [str(seeds), str(shape), *map(timing.show, [1e3 * np.median(iteration[0]), *ratios])]


def _race(shape: Shape, seeds: int, train: bool, rounds: int) -> np.ndarray:
    """Our seconds in each round, and under them Flax's."""
    rng, steps = np.random.default_rng(0), (shape.steps, shape.batch)
    h = rng.uniform(-1, 1, (shape.batch, shape.width)).astype(np.float32)
    xs, resets = shape.data().swapaxes(0, 1), rng.random(steps) < 0.1

    def compiled(run: Recurrence, params: Any) -> Compiled:
        work = jax.grad(lambda *args: (run(*args) ** 2).sum(), (0, 2)) if train else run
        if seeds == 1:
            return Compiled(work, params, h, xs, resets)
        return Compiled(
            jax.vmap(work), *jax.tree.map(lambda a: np.stack([a] * seeds), (params, h, xs, resets))
        )

    cell = nn.GRUCell(shape.width)
    variables = random_weights(lambda: cell.init(KEY, h, xs[0]))
    ours = compiled(at_once if train else by_steps, rnnkit.convert.from_flax(cell, variables)[1])
    flax = {
        f"flax {unroll}": compiled(functools.partial(scanned_by_hand, unroll), variables["params"])
        for unroll in FLAX_UNROLLS
    }
    times = timing.race({"ours": ours, **flax}, rounds)
    return np.array([times["ours"], min((times[name] for name in flax), key=statistics.median)])
