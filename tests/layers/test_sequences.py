"""Padding, batch axes, direction, resets, chunks and steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import (
    assert_close,
    assert_equal,
    normal,
    parts,
    random_params,
    random_parts,
    with_gradients,
)


@pytest.fixture(scope="module")
def two_way():
    rnn = rnnkit.LSTM(5, bidirectional=True)
    return rnn, random_params(rnn, 3)


def row(carry, index):
    return {name: part[:, index] for name, part in parts(carry).items()}


def test_a_short_row_equals_that_sequence_alone(two_way):
    rnn, params = two_way
    xs = normal(0, 2, 4, 3)
    carry, ys = rnn.apply(params, xs, seq_lengths=[4, 2])
    alone, ys_alone = rnn.apply(params, xs[1, :2])
    assert_close((row(carry, 1), ys[1, :2]), (parts(alone), ys_alone))
    assert not ys[1, 2:].any()
    assert carry.position.tolist() == [4, 2]


def test_junk_in_padding_reaches_no_output_or_gradient(implementation):
    rnn = rnnkit.LSTM(5, bidirectional=True, implementation=implementation)
    real = (np.arange(4) < np.array([[4], [2], [0]]))[..., None]
    run = with_gradients(lambda params, xs: rnn.apply(params, xs, seq_lengths=[4, 2, 0]), (0, 1))
    clean, *others = (
        run(random_params(rnn, 3), np.where(real, normal(0, 3, 4, 3), fill))
        for fill in np.float32([0, np.nan, np.inf])
    )
    assert_equal(others, [clean, clean])


def test_an_empty_row_returns_its_initial_state(two_way):
    rnn, params = two_way
    start = rnn.initialize_carry((2,), h=np.ones((2, 2, 5)))

    def empty_row(params):
        carry, ys = rnn.apply(params, normal(0, 2, 2, 3), seq_lengths=[2, 0], initial_carry=start)
        return carry.h[:, 1].sum() + ys[1].sum(), (carry, ys)

    gradients, (carry, ys) = jax.jit(jax.grad(empty_row, has_aux=True))(params)
    assert (carry.h[:, 1] == 1).all()
    assert not ys[1].any()
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("mask", [[1, 0, 0, 1], [0, 0, 1, 1]])
def test_holes_and_left_padding_are_skipped(two_way, mask):
    rnn, params = two_way
    xs, real = normal(0, 4, 3), np.array(mask, bool)
    carry, ys = rnn.apply(params, xs, mask=mask)
    assert_close((carry, ys[real]), rnn.apply(params, xs[real]))
    assert not ys[~real].any()


def test_traced_lengths_are_clamped(two_way):
    rnn, params = two_way
    xs = normal(0, 2, 4, 3)
    traced = jax.jit(lambda first, second: rnn.apply(params, xs, seq_lengths=[first, second]))(9, -1)
    assert_close(traced, rnn.apply(params, xs, seq_lengths=[4, 0]))


def test_narrow_lengths_do_not_overflow():
    rnn = rnnkit.GRU(2)
    carry, _ = rnn.apply(random_params(rnn, 1), normal(0, 1, 300, 1), seq_lengths=np.array([200], np.uint8))
    assert carry.position.tolist() == [200]
    run = jax.jit(lambda lengths: rnn.apply(random_params(rnn, 1), normal(0, 1, 3, 1), seq_lengths=lengths))
    assert run(np.array([2**32 - 1], np.uint32))[0].position.tolist() == [3]


@pytest.mark.parametrize(("batch_shape", "time_major"), [((2, 5), False), ((5, 2), True)])
def test_batch_axes_equal_the_flattened_batch(batch_shape, time_major):
    """One batch axis is as long as time, so that taking it for time would raise no error."""
    rnn = rnnkit.LSTM(5, reverse=time_major)
    params = random_params(rnn, 3)
    rows = np.prod(batch_shape)
    flat = {"xs": normal(0, rows, 5, 3), "mask": normal(1, rows, 5) < 1, "resets": normal(2, rows, 5) > 1}
    lengths = np.arange(rows) % 6

    def arrange(array):
        array = array.reshape(*batch_shape, *array.shape[1:])
        return np.moveaxis(array, 2, 0) if time_major else array

    def run(arrays, **keywords):
        function = with_gradients(
            lambda params, xs: rnn.apply(params, **arrays | {"xs": xs}, **keywords), (0, 1)
        )
        return jax.tree.map(np.asarray, function(params, arrays["xs"]))

    (d_params, d_xs), (carry, ys) = run(flat, seq_lengths=lengths)
    carry = jax.tree.map(lambda leaf: leaf.reshape(*batch_shape, *leaf.shape[1:]), carry)
    shaped = run(jax.tree.map(arrange, flat), seq_lengths=lengths.reshape(batch_shape), time_major=time_major)
    assert_close(shaped, ((d_params, arrange(d_xs)), (carry, arrange(ys))))


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3)])
def test_no_steps_or_no_rows(shape, implementation):
    rnn = rnnkit.Elman(5, bidirectional=True, implementation=implementation)
    params = random_params(rnn, 3)
    start = rnn.initialize_carry(shape[0], **random_parts(rnn, shape[:1]))

    def run(params):
        flags = np.ones(shape[:2], bool)
        return rnn.apply(params, np.zeros(shape, np.float32), initial_carry=start, mask=flags, resets=flags)

    gradients, result = with_gradients(run)(params)
    assert_equal(result, (start, np.zeros((*shape[:2], 10))))
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


def test_a_reverse_layers_last_output_depends_on_the_last_input_alone():
    rnn = rnnkit.Elman(4, num_layers=2, reverse=True)
    params = random_params(rnn, 3)
    gradient = jax.jit(jax.grad(lambda xs: rnn.apply(params, xs)[1][-1].sum()))(normal(0, 5, 3))
    assert gradient[-1].all()
    assert not gradient[:-1].any()


def test_a_reset_cuts_the_sequence_in_both_directions(two_way):
    rnn, params = two_way
    xs = normal(0, 4, 3)

    def run(xs):
        return rnn.apply(params, xs, resets=[0, 0, 1, 0])

    carry, ys = run(xs)
    (first, ys_first), (second, ys_second) = rnn.apply(params, xs[:2]), rnn.apply(params, xs[2:])
    assert_close(ys, jnp.concatenate([ys_first, ys_second]))
    assert_close((carry.h[0::2], carry.h[1::2]), (second.h[0::2], first.h[1::2]))
    assert (carry.position, carry.segment) == (4, 1)
    reach = jax.jit(jax.jacobian(lambda xs: run(xs)[1].sum(-1)))(xs).any(-1)
    assert_equal(reach, np.kron(np.eye(2), np.ones((2, 2))))


def test_a_reset_at_the_start_leaves_the_final_backward_state(two_way):
    rnn, params = two_way
    xs = normal(0, 4, 3)
    assert_close(
        rnn.apply(params, xs, resets=[1, 0, 0, 0])[0].states,
        rnn.apply(params, xs, resets=[0, 0, 0, 0])[0].states,
    )


def test_a_reset_counts_on_a_masked_step_but_not_past_the_length(two_way):
    rnn, params = two_way
    xs = normal(0, 5, 3)
    _, ys = rnn.apply(params, xs, mask=[1, 1, 0, 1, 1], resets=[0, 0, 1, 0, 0])
    assert_close((ys[:2], ys[3:]), (rnn.apply(params, xs[:2])[1], rnn.apply(params, xs[3:])[1]))
    start = rnn.initialize_carry((), **random_parts(rnn, ()))
    late = rnn.apply(params, xs, seq_lengths=3, resets=[0, 0, 0, 1, 1], initial_carry=start)
    assert_close(late, rnn.apply(params, xs, seq_lengths=3, initial_carry=start))


def test_a_scan_of_steps_and_chunks_agree_with_one_call():
    rnn = rnnkit.LSTM(4, num_layers=2)
    params, xs = random_params(rnn, 3), normal(0, 6, 2, 3)
    mask, resets = normal(1, 6, 2) < 0.7, normal(2, 6, 2) > 0.5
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

    expected, *others = (with_gradients(run)(params) for run in (whole, chunked, stepped))
    for actual in others:
        assert_close(actual, expected)
