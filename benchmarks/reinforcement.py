"""Times the recurrent work of PPO against a GRU that is scanned by hand in Flax, as RL code has it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rnnkit
from benchmarks import timing
from benchmarks.cases import Case, Suite
from benchmarks.report import Measurement
from benchmarks.workloads import Compiled, Shape, random_weights

EXAMPLE_SHAPE, EPOCHS, MINIBATCHES = Shape(64, 32, 64, 64), 4, 2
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


def iteration(case: Case) -> Iterator[Measurement]:
    """Each ratio is Flax's time, at its best unrolling, over ours.

    An iteration is one rollout, and then one gradient for each minibatch of each epoch.
    """
    minibatch = case.shape._replace(batch=max(1, case.shape.batch // MINIBATCHES))
    for name, seeds in (("One seed", 1), ("Eight seeds", 8)):
        rollout, gradient = (
            _race(case.shape, seeds, False, case.rounds),
            _race(minibatch, seeds, True, case.rounds),
        )
        rounds = min(rollout.shape[1], gradient.shape[1])  # A slow race has fewer.
        both = rollout[:, :rounds] + EPOCHS * MINIBATCHES * gradient[:, :rounds]
        for work, (ours, flax) in {"Rollout": rollout, "Gradient": gradient, "Iteration": both}.items():
            yield Measurement(name, work, str(case), timing.ratio(flax, ours), float(np.median(ours)))


def _race(shape: Shape, seeds: int, train: bool, rounds: int) -> np.ndarray:
    """Our seconds in each round, and under them Flax's."""
    rng, steps = np.random.default_rng(0), (shape.steps, shape.batch)
    h = rng.uniform(-1, 1, (shape.batch, shape.width)).astype(np.float32)
    xs, resets = shape.data(time_major=True), rng.random(steps) < 0.1

    def compiled(run: Recurrence, params: Any) -> Compiled:
        work = jax.grad(lambda *args: (run(*args) ** 2).sum(), (0, 2)) if train else run
        if seeds == 1:
            return Compiled(work, params, h, xs, resets)
        return Compiled(
            jax.vmap(work), *jax.tree.map(lambda a: np.stack([a] * seeds), (params, h, xs, resets))
        )

    cell = nn.GRUCell(shape.width)
    variables = random_weights(cell, h, xs[0])
    ours = compiled(at_once if train else by_steps, rnnkit.convert.from_flax(cell, variables)[1])
    flax: list[timing.Run] = [
        compiled(functools.partial(scanned_by_hand, unroll), variables["params"]) for unroll in (1, 4)
    ]
    return np.array(list(timing.race({"ours": ours, "Flax": flax}, rounds).values()))


SUITES = {"ppo": Suite(iteration, layers=("GRU",), shapes=(EXAMPLE_SHAPE,))}
