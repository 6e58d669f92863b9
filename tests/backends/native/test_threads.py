"""Any number of workers, and any way of running them, gives the same outputs and never hangs."""

import dataclasses
import pathlib
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import rnnkit
from tests.support import mock_xla
from tests.support.helpers import assert_close, assert_equal, normal, random_params, with_gradients

# The layer; its rows, steps and input features; and what the plans of both passes for 16 workers must do.
CASES = {
    "groups of rows": (
        rnnkit.LSTM(37),
        (53, 61, 19),
        lambda plan: plan.groups > 8 and plan.packs_matrices and plan.steps > plan.window,
    ),
    "helpers with matmuls": (
        rnnkit.LSTM(191),
        (7, 17, 300),
        lambda plan: plan.groups == 1 and plan.workers > 2 and plan.packs_matrices,
    ),
    "helpers with a few rows": (
        rnnkit.LSTM(191),
        (2, 6, 300),
        lambda plan: plan.groups == 1 and plan.workers > 2 and not plan.packs,
    ),
    "helpers with stages": (
        rnnkit.LSTM(191, layer_norm=True),
        (31, 9, 5),
        lambda plan: plan.groups == 1 and plan.workers > 2,
    ),
    "helpers with units": (rnnkit.MinGRU(403), (1, 210, 1), lambda plan: plan.workers > 2),
    "helpers before and after the loop": (
        rnnkit.LRU(40, state_size=403),
        (1, 210, 9),
        lambda plan: plan.workers > 2,
    ),
    "matrices in place": (
        rnnkit.LSTM(191),
        (41, 1, 300),
        lambda plan: plan.workers > 2 and not plan.packs,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_workers_and_their_schedule_change_no_output(case, monkeypatch):
    layer, shape, is_reached = CASES[case]
    rnn, reference = (dataclasses.replace(layer, implementation=name) for name in ("native", "reference"))
    if case.startswith("helpers"):  # Narrow matrices then count as too large for groups of rows.
        monkeypatch.setattr("rnnkit.backends.native.plan._IN_CACHE", 2**12)
    arrays = random_params(rnn, shape[-1]), normal(0, *shape)
    mask = np.random.default_rng(0).random(shape[:2]) < 0.9

    def training(rnn):
        return with_gradients(lambda *arrays: rnn.apply(*arrays, mask=mask), (0, 1))

    expected, outputs = training(reference)(*arrays), []
    for workers in 1, 2, 16:
        with mock_xla.guarded(workers) as pool:
            run = training(rnn)
            first = jax.block_until_ready(run(*arrays))
            for pool.schedule in mock_xla.SCHEDULES[: 1 if workers == 1 else None]:
                assert_equal(run(*arrays), first)
            for pool.size in 0, 3:  # A program may run on a smaller pool than it was compiled for.
                pool.schedule = "at once"
                assert_equal(run(*arrays), first)
            if workers == 16 and case.startswith("helpers"):
                pool.size = 16
                for _ in range(100):  # A worker is handed work only if the system has started it in time.
                    if not pool.helpers:
                        assert_equal(run(*arrays), first)
                assert pool.helpers
        assert_close(first, expected, 1e-4)
        outputs.append(first[1])
        if workers == 1 and case == "groups of rows":
            assert all(plan.rows > 2 * plan.block_rows for plan in pool.plans)
    assert all(map(is_reached, pool.plans)), pool.plans[:2]
    assert_equal(outputs[1:], outputs[:-1])


def test_a_kernel_flushes_subnormals_on_any_thread_and_then_restores_its_mode():
    rnn = rnnkit.Elman(1, activation="relu", use_bias=False, implementation="native")
    small = np.full((1, 1), 1e-20, np.float32)
    params = {"layer_0": {"forward": {"kernel": small, "recurrent_kernel": small}}}
    with mock_xla.guarded(1) as pool, mock.patch.object(pool, "call", wraps=pool.call) as call:
        jax.block_until_ready(rnn.apply(params, small[None]))
    final, *_ = pool.call(*call.call_args.args)  # Unlike XLA's threads, this one keeps subnormals.
    assert final.view(np.int32).item() == 0
    assert (small * small).view(np.int32).item() > 0


FROM_THREADS = """
import concurrent.futures, threading
import jax, numpy as np, rnnkit

barrier = threading.Barrier(4)

def train(number):
    rnn = rnnkit.Elman(400 if number % 2 else 40, implementation="native")
    shapes = jax.eval_shape(lambda: rnn.init(jax.random.key(0), 8))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda a: rng.normal(0, 0.03, a.shape).astype("f"), shapes)
    xs = rng.normal(size=(24, 50, 8)).astype("f")
    run = jax.jit(jax.value_and_grad(lambda params: rnn.apply(params, xs)[1].sum()))
    barrier.wait()
    return {b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(run(params))) for _ in range(20)}

with concurrent.futures.ThreadPoolExecutor(4) as executor:
    found = list(executor.map(train, range(4)))
assert all(len(results) == 1 for results in found) and found[:2] == found[2:] and found[0] != found[1]
"""


def test_python_threads_may_make_the_first_calls_together():
    root = pathlib.Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", FROM_THREADS], cwd=root, check=True, timeout=300)
