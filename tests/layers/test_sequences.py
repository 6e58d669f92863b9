"""Padding, batch axes, direction, resets, chunks and steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import (
    LAYERS,
    assert_close,
    assert_equal,
    normal,
    parts,
    random_params,
    random_parts,
    score,
)


@pytest.fixture
def stacked(implementation):
    rnn = rnnkit.LSTM(5, num_layers=2, bidirectional=True, implementation=implementation)
    return rnn, random_params(rnn, 3)


def row(carry, index):
    return {name: part[:, index] for name, part in parts(carry).items()}


def test_a_short_row_equals_that_sequence_alone(stacked):
    rnn, params = stacked
    xs = normal(0, 2, 4, 3)
    carry, ys = rnn.apply(params, xs, seq_lengths=[4, 2])
    alone, ys_alone = rnn.apply(params, xs[1, :2])
    assert_close((row(carry, 1), ys[1, :2]), (parts(alone), ys_alone))
    assert not ys[1, 2:].any()
    assert carry.position.tolist() == [4, 2]


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_junk_in_padding_reaches_no_output_or_gradient(stacked, junk):
    rnn, params = stacked
    real = (np.arange(4) < np.array([[4], [2], [0]]))[..., None]

    def run(fill):
        xs = np.where(real, normal(0, 3, 4, 3), np.float32(fill))
        gradients = jax.grad(lambda *args: score(rnn.apply(*args, seq_lengths=[4, 2, 0])), (0, 1))(params, xs)
        return rnn.apply(params, xs, seq_lengths=[4, 2, 0]), gradients

    assert_equal(run(junk), run(0))


def test_an_empty_row_returns_its_initial_state(stacked):
    rnn, params = stacked
    start = rnn.initialize_carry((2,), h=np.ones((4, 2, 5)))

    def empty_row(params):
        carry, ys = rnn.apply(params, normal(0, 2, 2, 3), seq_lengths=[2, 0], initial_carry=start)
        return carry.h[:, 1].sum() + ys[1].sum(), (carry, ys)

    gradients, (carry, ys) = jax.grad(empty_row, has_aux=True)(params)
    assert (carry.h[:, 1] == 1).all()
    assert not ys[1].any()
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("mask", [[1, 0, 1], [0, 0, 1]])
def test_holes_and_left_padding_are_skipped(stacked, mask):
    rnn, params = stacked
    xs, real = normal(0, 3, 3), np.array(mask, bool)
    carry, ys = rnn.apply(params, xs, mask=mask)
    assert_close((carry, ys[real]), rnn.apply(params, xs[real]))
    assert not ys[~real].any()


def test_traced_lengths_are_clamped(stacked):
    rnn, params = stacked
    xs = normal(0, 2, 4, 3)
    traced = jax.jit(lambda first, second: rnn.apply(params, xs, seq_lengths=[first, second]))(9, -1)
    assert_close(traced, rnn.apply(params, xs, seq_lengths=[4, 0]))


def test_narrow_lengths_do_not_overflow():
    rnn = rnnkit.GRU(2)
    carry, _ = rnn.apply(random_params(rnn, 1), normal(0, 1, 300, 1), seq_lengths=np.array([200], np.uint8))
    assert carry.position.tolist() == [200]
    run = jax.jit(lambda lengths: rnn.apply(random_params(rnn, 1), normal(0, 1, 3, 1), seq_lengths=lengths))
    assert run(np.array([2**32 - 1], np.uint32))[0].position.tolist() == [3]


@pytest.mark.parametrize("batch_shape", [(2, 2), (2, 5)])
@pytest.mark.parametrize("time_major", [False, True])
def test_batch_axes_equal_the_flattened_batch(stacked, batch_shape, time_major):
    rnn, params = stacked
    rows = np.prod(batch_shape)
    flat = {"xs": normal(0, rows, 5, 3), "mask": normal(1, rows, 5) < 1, "resets": normal(2, rows, 5) > 1}
    lengths = np.arange(rows) % 6

    def arrange(array):
        array = array.reshape(*batch_shape, *array.shape[1:])
        return np.moveaxis(array, 2, 0) if time_major else array

    def run(arrays, **keywords):
        def loss(params, xs):
            result = rnn.apply(params, **arrays | {"xs": xs}, **keywords)
            return score(result), result

        return jax.grad(loss, (0, 1), has_aux=True)(params, arrays["xs"])

    (d_params, d_xs), (carry, ys) = run(flat, seq_lengths=lengths)
    carry = jax.tree.map(lambda leaf: leaf.reshape(*batch_shape, *leaf.shape[1:]), carry)
    shaped = run(jax.tree.map(arrange, flat), seq_lengths=lengths.reshape(batch_shape), time_major=time_major)
    assert_close(shaped, ((d_params, arrange(d_xs)), (carry, arrange(ys))))


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3)])
def test_no_steps_or_no_rows(stacked, shape):
    rnn, params = stacked
    start = rnn.initialize_carry(shape[0], **random_parts(rnn, shape[:1]))

    def run(params):
        flags = np.ones(shape[:2], bool)
        return rnn.apply(params, np.zeros(shape, np.float32), initial_carry=start, mask=flags, resets=flags)

    assert_equal(run(params), (start, np.zeros((*shape[:2], 10))))
    assert not any(leaf.any() for leaf in jax.tree.leaves(jax.grad(lambda p: score(run(p)))(params)))


def test_a_reverse_layers_last_output_depends_on_the_last_input_alone(implementation):
    rnn = rnnkit.GRU(4, num_layers=2, reverse=True, implementation=implementation)
    params = random_params(rnn, 3)
    gradient = jax.grad(lambda xs: rnn.apply(params, xs)[1][-1].sum())(normal(0, 5, 3))
    assert gradient[-1].all()
    assert not gradient[:-1].any()


def test_a_reset_cuts_the_sequence_in_both_directions(stacked):
    rnn, params = stacked
    xs = normal(0, 4, 3)

    def run(xs):
        return rnn.apply(params, xs, resets=[0, 0, 1, 0])

    carry, ys = run(xs)
    (first, ys_first), (second, ys_second) = rnn.apply(params, xs[:2]), rnn.apply(params, xs[2:])
    assert_close(ys, jnp.concatenate([ys_first, ys_second]))
    assert_close((carry.h[0::2], carry.h[1::2]), (second.h[0::2], first.h[1::2]))
    assert (carry.position, carry.segment) == (4, 1)
    reach = jax.jacobian(lambda xs: run(xs)[1].sum(-1))(xs).any(-1)
    assert_equal(reach, np.kron(np.eye(2), np.ones((2, 2))))


def test_a_reset_at_the_start_leaves_the_final_backward_state(stacked):
    rnn, params = stacked
    xs = normal(0, 4, 3)
    assert_close(rnn.apply(params, xs, resets=[1, 0, 0, 0])[0].states, rnn.apply(params, xs)[0].states)


def test_a_reset_counts_on_a_masked_step_but_not_past_the_length(stacked):
    rnn, params = stacked
    xs = normal(0, 5, 3)
    _, ys = rnn.apply(params, xs, mask=[1, 1, 0, 1, 1], resets=[0, 0, 1, 0, 0])
    assert_close((ys[:2], ys[3:]), (rnn.apply(params, xs[:2])[1], rnn.apply(params, xs[3:])[1]))
    start = rnn.initialize_carry((), **random_parts(rnn, ()))
    late = rnn.apply(params, xs, seq_lengths=3, resets=[0, 0, 0, 1, 1], initial_carry=start)
    assert_close(late, rnn.apply(params, xs, seq_lengths=3, initial_carry=start))


@pytest.mark.parametrize("cell", LAYERS)
def test_a_scan_of_steps_and_chunks_agree_with_one_call(cell, implementation):
    rnn = LAYERS[cell](4, num_layers=2, implementation=implementation)
    params, xs = random_params(rnn, 3), normal(0, 7, 2, 3)
    mask, resets = normal(1, 7, 2) < 0.7, normal(2, 7, 2) > 0.5
    restart = rnn.initialize_carry(2, **random_parts(rnn, (2,)))

    def chunk(params, part, carry=None):
        keywords = {"mask": mask[part], "resets": resets[part], "reset_to": restart, "time_major": True}
        return rnn.apply(params, xs[part], initial_carry=carry, **keywords)

    def whole(params):
        return chunk(params, slice(None))

    def chunked(params):
        carry, first = chunk(params, slice(3))
        carry, second = chunk(params, slice(3, None), carry)
        return carry, jnp.concatenate([first, second])

    def stepped(params):
        def body(carry, now):
            return rnn.step(params, carry, now[0], mask=now[1], reset=now[2], reset_to=restart)

        return jax.lax.scan(body, rnn.initialize_carry((2,)), (xs, mask, resets))

    expected, *others = (
        jax.jit(lambda p, run=run: (run(p), jax.grad(lambda p: score(run(p)))(p)))(params)
        for run in (whole, chunked, stepped)
    )
    for actual in others:
        assert_close(actual, expected)
