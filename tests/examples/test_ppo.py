"""The PPO example, and the benchmark of its recurrent work."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.image import imread

import rnnkit.linen
from benchmarks import reinforcement
from benchmarks.cases import Case
from benchmarks.workloads import Shape
from tests.support.example_runs import error_of, figure, run_example
from tests.support.helpers import KEY, assert_close, normal

# isort: split
import ppo
from ppo import FORWARD, LEFT, RIGHT


@pytest.fixture
def defaults(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ppo"])
    return ppo.parse_options()


@pytest.mark.slow
@pytest.mark.optimized
def test_every_seed_solves_the_maze_and_is_plotted(tmp_path, capsys):
    output = run_example("ppo", "--seeds=2", "--plot", tmp_path / "returns.png")
    returns = [float(text) for text in output.splitlines()[0].partition(": ")[2].split()]
    assert len(returns) == 2
    assert min(returns) > 0.97
    assert "mean return" in capsys.readouterr().err
    assert imread(tmp_path / "returns.png").std() > 0


@pytest.mark.slow
@pytest.mark.optimized
def test_without_memory_the_agent_only_guesses(tmp_path):
    output = run_example("ppo", "--seeds=2", "--no-memory", "--plot", tmp_path / "returns.svg")
    assert figure(output, "mean return") == pytest.approx(0.5, abs=0.05)


def test_only_a_turn_at_the_junction_ends_an_episode_and_only_the_start_shows_the_sign():
    maze = fresh = ppo.Maze(
        goal=jnp.array([LEFT, RIGHT]), length=jnp.array([2, 2]), position=jnp.zeros(2, int)
    )
    history, move = [], jax.jit(lambda maze, action: (maze.observe(), *maze.move(action, fresh)))
    for action in (LEFT, FORWARD, RIGHT, FORWARD, FORWARD, RIGHT, FORWARD):
        observation, maze, reward, done = move(maze, np.full(2, action))
        history.append((np.argmax(observation, -1).tolist(), reward.tolist(), done.tolist()))
    signs, corridor, junction = (([*sights], [0, 0], [False, False]) for sights in ((1, 2), (0, 0), (3, 3)))
    assert history == [signs, signs, corridor, corridor, junction, ([3, 3], [0, 1], [True, True]), signs]


def test_advantages_are_the_discounted_sums_of_errors_within_an_episode():
    reward, value, done = normal(0, 9, 3), normal(1, 10, 3), normal(2, 9, 3) > 0.5
    expected = np.zeros((9, 3))
    for start, row in np.ndindex(9, 3):
        for time in range(start, 9):
            following = 0 if done[time, row] else value[time + 1, row]
            error = reward[time, row] + ppo.DISCOUNT * following - value[time, row]
            expected[start, row] += (ppo.DISCOUNT * ppo.GAE_LAMBDA) ** (time - start) * error
            if done[time, row]:
                break
    rollout = ppo.Rollout(None, None, None, None, value[:-1], reward, done)
    np.testing.assert_allclose(jax.jit(ppo.estimate_advantages)(rollout, value[-1]), expected, atol=1e-5)


@pytest.mark.slow
def test_the_update_sees_the_policy_that_acted_even_in_an_episode_that_spans_rollouts(defaults):
    agent, maze = ppo.Agent(rnnkit.linen.GRU(8), memory=True), ppo.Maze.draw(KEY, 6, 12)
    episodes = ppo.Episodes(maze, agent.gru.initialize_carry(6), np.ones(6, bool))
    shapes = jax.eval_shape(agent.init, KEY, episodes.carry, maze.observe()[None], episodes.is_new[None])
    params = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape) / 3, shapes)
    collect = jax.jit(lambda episodes, key: ppo.collect(agent, params, episodes, key, defaults))
    episodes, first, last_value = collect(episodes, jax.random.key(1))
    _, second, _ = collect(episodes, jax.random.key(2))
    assert second.reset[1:].any()
    assert not second.reset[0].all()
    np.testing.assert_array_equal(second.reset, np.concatenate([first.done[-1:], second.done[:-1]]))
    logits, values = jax.jit(agent.apply)(params, episodes.carry, second.observation, second.reset)
    assert_close(
        (ppo.log_probability_of(second.action, logits), values), (second.log_probability, second.value)
    )
    assert_close(last_value, second.value[0])


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--minibatches=5", "--minibatches 5 must divide --environments 32"),
        ("--plot=returns.txt", "--plot must be a .png, .svg or .pdf file"),
        ("--plot=missing/returns.png", "in a folder that exists"),
    ],
)
def test_a_bad_option_is_named_before_training(option, cause, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        run_example("ppo", option)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("last", "cause"), [(np.nan, "ended no episode"), (1.0, "cannot write")])
def test_a_run_that_cannot_finish_says_why(last, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(ppo, "train", lambda *_: np.array([[0.5, np.nan], [1.0, last]]))
    (tmp_path / "folder.png").mkdir()
    assert cause in error_of(run_example, "ppo", "--plot", tmp_path / "folder.png")


def test_the_benchmark_has_the_sizes_of_the_example(defaults):
    shape = Shape(defaults.steps, defaults.environments, defaults.features, defaults.features)
    assert shape == reinforcement.EXAMPLE_SHAPE
    assert (defaults.epochs, defaults.minibatches) == (reinforcement.EPOCHS, reinforcement.MINIBATCHES)


@pytest.mark.slow
def test_the_benchmark_races_the_same_function_for_one_seed_and_for_eight():
    h, xs, resets, cell = normal(0, 4, 4), normal(1, 5, 4, 3), normal(2, 5, 4) > 0.5, nn.GRUCell(4)
    variables = jax.jit(cell.init)(KEY, h, xs[0])
    expected = reinforcement.scanned_by_hand(1, variables["params"], h, xs, resets)
    for ours in (reinforcement.by_steps, reinforcement.at_once):
        assert_close(jax.jit(ours)(rnnkit.convert.from_flax(cell, variables)[1], h, xs, resets), expected)
    results = list(reinforcement.iteration(Case("GRU", Shape(5, 4, 3, 4), rounds=1, peers=frozenset())))
    assert [result.work for result in results] == ["One seed"] * 3 + ["Eight seeds"] * 3
    assert all(result.value > 0 for result in results)
