"""Trains agents by recurrent PPO to find their way through a T-maze, and plots their returns.

A sign at the start of a corridor says which way to turn at its end. The correct turn earns 1 and the
other 0, so an agent without memory cannot expect more than 0.5. The rollout runs rnnkit's Linen GRU with
`step`, and the update with `apply` and `resets`. Several seeds train at once under `vmap`.
"""

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import inputs
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from tqdm import trange

import rnnkit.linen
from rnnkit import Carry
from rnnkit.rng import Stream

ACTIONS = FORWARD, LEFT, RIGHT = range(3)
DISCOUNT, GAE_LAMBDA, CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.98, 0.9, 0.2, 0.5, 0.01
LAST_ROLLOUTS = 10  # The final return is the mean over these.


class Maze(NamedTuple):
    """A batch of T-mazes. The corridor is one-way, so an agent cannot use its position as a memory."""

    goal: Array
    length: Array
    position: Array

    @staticmethod
    def draw(key: Array, count: int, longest: int) -> "Maze":
        goal_key, length_key = jax.random.split(key)
        goal = jax.random.randint(goal_key, (count,), LEFT, RIGHT + 1)
        return Maze(goal, jax.random.randint(length_key, (count,), 1, longest + 1), jnp.zeros_like(goal))

    def observe(self) -> Array:
        """One of four sights: the corridor, a sign to the left, a sign to the right, or the junction."""
        sight = jnp.select([self.position == 0, self.position == self.length], [self.goal, 3], 0)
        return jax.nn.one_hot(sight, 4)

    def move(self, action: Array, fresh: "Maze") -> tuple["Maze", Array, Array]:
        """The next mazes, the rewards, and which episodes have ended. Those go on in the `fresh` mazes."""
        done = (self.position == self.length) & (action != FORWARD)
        moved = self._replace(position=jnp.minimum(self.position + (action == FORWARD), self.length))
        reward = (done & (action == self.goal)).astype(jnp.float32)
        return jax.tree.map(functools.partial(jnp.where, done), fresh, moved), reward, done


class Agent(nn.Module):
    """An actor and a critic that share a GRU. Without memory, the GRU is reset before every step."""

    gru: rnnkit.linen.GRU
    memory: bool

    def setup(self) -> None:
        self.embed = nn.Dense(self.gru.features)
        self.actor = nn.Dense(len(ACTIONS), kernel_init=nn.initializers.zeros)
        self.critic = nn.Dense(1, kernel_init=nn.initializers.zeros)

    def __call__(self, carry: Carry, observations: Array, resets: Array) -> tuple[Array, Array]:
        """Logits `[time, environments, actions]` and values `[time, environments]` for a whole rollout."""
        xs = nn.relu(self.embed(observations))
        hs = self.gru(xs, initial_carry=carry, resets=resets | (not self.memory), time_major=True)
        return self.actor(hs), self.critic(hs)[..., 0]

    def step(self, carry: Carry, observation: Array, reset: Array) -> tuple[Carry, Array, Array]:
        carry, h = self.gru.step(carry, nn.relu(self.embed(observation)), reset=reset | (not self.memory))
        return carry, self.actor(h), self.critic(h)[..., 0]


class Episodes(NamedTuple):
    """The episodes under way, one in each environment. They go on from one rollout to the next."""

    maze: Maze
    carry: Carry
    is_new: Array


class Rollout(NamedTuple):
    """Each array is `[time, environments, ...]`."""

    observation: Array
    reset: Array
    """True at an episode's first step, which is one step after the `done` of the episode before."""
    action: Array
    log_probability: Array
    value: Array
    reward: Array
    done: Array


def log_probability_of(action: Array, logits: Array) -> Array:
    return -optax.softmax_cross_entropy_with_integer_labels(logits, action)


def collect(
    agent: Agent, params: Any, episodes: Episodes, key: Array, options: argparse.Namespace
) -> tuple[Episodes, Rollout, Array]:
    """Acts for `--steps` steps. The last result is the value of the states that it stops in."""
    step: Any = functools.partial(agent.apply, params, method="step")

    def act(episodes: Episodes, key: Array) -> tuple[Episodes, Rollout]:
        action_key, maze_key = jax.random.split(key)
        observation = episodes.maze.observe()
        carry, logits, value = step(episodes.carry, observation, episodes.is_new)
        action = jax.random.categorical(action_key, logits)
        maze, reward, done = episodes.maze.move(action, Maze.draw(maze_key, len(action), options.corridor))
        chosen = log_probability_of(action, logits)
        record = Rollout(observation, episodes.is_new, action, chosen, value, reward, done)
        return Episodes(maze, carry, done), record

    episodes, rollout = jax.lax.scan(act, episodes, jax.random.split(key, options.steps))
    *_, last_value = step(episodes.carry, episodes.maze.observe(), episodes.is_new)
    return episodes, rollout, last_value


def estimate_advantages(rollout: Rollout, last_value: Array) -> Array:
    """Generalised advantage estimation (GAE). No reward counts for an episode before its own."""
    discounts = DISCOUNT * ~rollout.done
    next_values = jnp.concatenate([rollout.value[1:], last_value[None]])
    errors = rollout.reward + discounts * next_values - rollout.value

    def add(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        error, discount = now
        return (error + GAE_LAMBDA * discount * later,) * 2

    return jax.lax.scan(add, jnp.zeros_like(last_value), (errors, discounts), reverse=True)[1]


def ppo_loss(params: Any, agent: Agent, carry: Carry, rollout: Rollout, advantages: Array) -> Array:
    """PPO's clipped objective, with value and entropy terms. `carry` is from before the rollout."""
    results: Any = agent.apply(params, carry, rollout.observation, rollout.reset)
    logits, values = results
    ratios = jnp.exp(log_probability_of(rollout.action, logits) - rollout.log_probability)
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = jnp.minimum(ratios * scaled, ratios.clip(1 - CLIP, 1 + CLIP) * scaled)
    value_error = (values - (rollout.value + advantages)) ** 2
    entropy = optax.softmax_cross_entropy(logits, nn.softmax(logits))
    return (-gain + VALUE_WEIGHT * value_error - ENTROPY_WEIGHT * entropy).mean()


def train(agent: Agent, options: argparse.Namespace) -> np.ndarray:
    """The mean return of the episodes that ended in each rollout, `[iterations, seeds]`. NaN if none did."""
    updates_in_all = options.iterations * options.epochs * options.minibatches
    schedule = optax.linear_schedule(options.learning_rate, 0, updates_in_all)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(schedule, eps=1e-5))

    def start(seed: Array) -> tuple[Any, Any, Episodes]:
        stream, count = Stream(seed), options.environments
        maze = Maze.draw(stream.next("mazes"), count, options.corridor)
        episodes = Episodes(maze, agent.gru.initialize_carry(count), jnp.ones(count, bool))
        params = agent.init(
            stream.next("params"), episodes.carry, maze.observe(), episodes.is_new, method="step"
        )
        return params, optimizer.init(params), episodes

    def iterate(state: tuple[Any, Any, Episodes], seed: Array, iteration: int) -> tuple[Any, Array]:
        (params, moments, before), stream = state, Stream(seed, iteration)
        after, rollout, last_value = collect(agent, params, before, stream.next("rollout"), options)
        advantages = estimate_advantages(rollout, last_value)

        def update(learner: tuple[Any, Any], rows: Array) -> tuple[tuple[Any, Any], None]:
            params, moments = learner
            minibatch = jax.tree.map(lambda array: array[:, rows], (rollout, advantages))
            gradients = jax.grad(ppo_loss)(params, agent, before.carry.take(rows), *minibatch)
            updates, moments = optimizer.update(gradients, moments)
            return (optax.apply_updates(params, updates), moments), None

        # A minibatch takes whole environments, since the GRU needs each one's steps in order.
        rows = jnp.tile(jnp.arange(options.environments), (options.epochs, 1))
        rows = jax.random.permutation(stream.next("minibatches"), rows, axis=1, independent=True)
        learner, _ = jax.lax.scan(
            update, (params, moments), rows.reshape(options.epochs * options.minibatches, -1)
        )
        return (*learner, after), rollout.reward.sum() / rollout.done.sum()

    stream = Stream(options.seed)
    seeds = jnp.stack([stream.next("agent") for _ in range(options.seeds)])
    state, returns = jax.jit(jax.vmap(start))(seeds), []
    iterate_all = jax.jit(jax.vmap(iterate, in_axes=(0, 0, None)))
    for iteration in (progress := trange(options.iterations, desc="training", mininterval=1)):
        state, latest = iterate_all(state, seeds, iteration)
        returns.append(np.asarray(latest))
        progress.set_postfix_str(f"mean return {returns[-1].mean():.2f}", refresh=False)
    return np.stack(returns)


def plot(returns: np.ndarray, options: argparse.Namespace) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Steps in the environments", ylabel="Mean return", ylim=(0, 1.02))
    axes.set_title(f"PPO {'without' if options.no_memory else 'with'} memory: one line for each seed")
    axes.plot(np.arange(1, len(returns) + 1) * options.steps * options.environments, returns, linewidth=1)
    axes.axhline(0.5, color="grey", linestyle="--", label="Guessing")
    axes.legend(loc="lower right")
    return figure


def parse_options() -> argparse.Namespace:
    parser = inputs.make_parser(__doc__)
    add = parser.add_argument
    add("--seeds", type=inputs.count, default=4, help="agents to train at once, each from a seed of its own")
    add("--no-memory", action="store_true", help="reset the GRU before every step")
    add("--plot", type=Path, default=Path("returns.png"), metavar="FILE", help="a PNG, SVG or PDF to write")
    add("--corridor", type=inputs.count, default=12, help="most moves from the sign to the junction")
    add("--features", type=inputs.count, default=64, help="width of the GRU and of its input")
    add("--iterations", type=inputs.count, default=60, help="rollouts, each followed by an update")
    add("--environments", type=inputs.count, default=32, help="mazes that an agent runs at once")
    add("--steps", type=inputs.count, default=64, help="steps of each environment in a rollout")
    add("--epochs", type=inputs.count, default=4, help="passes over a rollout in its update")
    add("--minibatches", type=inputs.count, default=2, help="optimiser steps in an epoch")
    add("--learning-rate", type=inputs.positive, default=0.003, help="initial learning rate")
    options = parser.parse_args()
    if options.environments % options.minibatches:
        parser.error(f"--minibatches {options.minibatches} must divide --environments {options.environments}")
    if options.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
        parser.error(f"--plot must be a .png, .svg or .pdf file in a folder that exists, got {options.plot}")
    return options


def main() -> None:
    options = parse_options()
    returns = train(Agent(rnnkit.linen.GRU(options.features), memory=not options.no_memory), options)
    final = np.ma.masked_invalid(returns[-LAST_ROLLOUTS:]).mean(0)
    if np.ma.is_masked(final):
        inputs.fail("an agent ended no episode in its last rollouts; raise --steps or lower --learning-rate")
    print(f"final return of each seed: {' '.join(f'{value:.3f}' for value in final)}")
    print(f"mean return: {final.mean():.3f}, where guessing earns 0.5 and the best is 1")
    try:
        plot(returns, options).savefig(options.plot)
    except OSError as error:
        inputs.fail(f"cannot write {options.plot}: {error.strerror}")
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    inputs.run(main)
