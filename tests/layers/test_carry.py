"""Reading, replacing, picking, repeating and merging the states of a carry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import assert_equal, normal, random_params


class Memory(rnnkit.ElmanCell):
    def state_features(self):
        return {"h": self.features, "where": (2, 3)}


MIXED = rnnkit.RNN([rnnkit.LSTMCell(4), rnnkit.LRUCell(3)], bidirectional=True)
SPATIAL = rnnkit.ConvLSTM([2, 3], (3,), bidirectional=True)
UNEVEN = rnnkit.LSTM([4, 2])


def filled(rnn, batch_shape, seed=0):
    """A carry in which every number differs, counters and imaginary parts included."""
    noise = np.random.default_rng(seed)

    def fill(leaf):
        real, imaginary = 100 * noise.random((2, *leaf.shape))
        return (real + 1j * imaginary if np.iscomplexobj(leaf) else real).astype(leaf.dtype)

    like = np.zeros((*batch_shape, 5, 1), "f")
    return jax.tree.map(fill, jax.eval_shape(lambda: rnn.initialize_carry(batch_shape, like=like)))


def assert_same(actual, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, wanted)


@pytest.mark.parametrize("rnn", [MIXED, SPATIAL])
def test_take_where_and_broadcast_act_on_every_leaf_as_numpy_would(rnn):
    carry, other, row = filled(rnn, (3, 2)), filled(rnn, (3, 2), 1), filled(rnn, ())
    for rows in ([2, 0, -1, 0], 1, [[0], [2]], []):
        assert_same(carry.take(rows), jax.tree.map(lambda leaf, rows=rows: leaf[rows], carry))
    flags = np.array([[1, 0], [0, 0], [1, 1]], bool)
    chosen = jax.tree.map(lambda a, b: np.where(flags.T, a.T, b.T).T, carry, other)
    assert_same([carry.where(flags, other), carry.where(flags.astype("f"), other)], [chosen] * 2)
    assert_same(row.broadcast((3, 2)), jax.tree.map(lambda leaf: np.array([[leaf] * 2] * 3), row))
    assert_same(carry.take([1]).broadcast((4, 2)), carry.take([1] * 4))


def test_a_traced_row_or_flag_that_would_be_refused_gives_nan():
    carry = filled(UNEVEN, (3,))
    taken, chosen = jax.jit(lambda n: (carry.take(n), carry.where(n, carry)))(np.array([0, 3, 1]))
    for result in (taken, chosen):
        assert np.isnan(result.states[1]["c"]).all(-1).tolist() == [False, True, False]


def test_a_learned_state_gets_the_gradients_of_all_rows():
    rnn, xs, h = rnnkit.Elman(4), normal(0, 2, 5, 3), normal(1, 1, 4)
    params = random_params(rnn, 3)

    def gradient(make, h):
        return jax.grad(lambda h: rnn.apply(params, xs, initial_carry=make(h))[1].sum())(h)

    by_row = gradient(lambda h: rnn.initialize_carry(2, h=h), np.stack([h, h], 1))
    shared = gradient(lambda h: rnn.initialize_carry((), h=h).broadcast(2), h)
    np.testing.assert_allclose(shared, by_row.sum(1), rtol=1e-5)


@pytest.mark.parametrize("rnn", [MIXED, SPATIAL])
def test_merged_directions_start_a_new_sequence(rnn):
    carry, zeros = filled(rnn, (2,)), np.zeros(2, np.int32)
    joins = {
        "concat": lambda *both: np.concatenate(both, -1),
        "sum": np.add,
        "mean": lambda a, b: (a + b) / 2,
    }
    for merge, join in joins.items():
        states = tuple(jax.tree.map(join, *carry.states[first : first + 2]) for first in (0, 2))
        assert_same(carry.merge_directions(merge), rnnkit.Carry(states, zeros, zeros))


def test_a_decoder_takes_the_merged_carry_and_says_so_without_it():
    carry, decoder = filled(rnnkit.GRU([2, 3], bidirectional=True), (2,)), rnnkit.GRU([4, 6])
    params, x = random_params(decoder, 3), normal(0, 2, 3)
    assert jax.eval_shape(decoder.step, params, carry.merge_directions(), x)[1].shape == (2, 6)
    with pytest.raises(ValueError, match="merge_directions"):
        decoder.step(params, carry, x)


def test_a_part_that_differs_between_layers_is_read_and_replaced_state_by_state():
    carry, (wide, narrow) = filled(UNEVEN, (3,)), (normal(0, 3, 4), normal(1, 3, 2))
    with pytest.raises(ValueError, match=r"\(3, 4\), \(3, 2\).*carry\.states"):
        _ = carry.h
    states = carry.states[0] | {"h": wide}, {"h": narrow, "c": narrow}
    wanted = rnnkit.Carry(states, carry.position, carry.segment)
    assert_same(carry.replace(h=[wide, narrow], c=[None, narrow]), wanted)
    assert_same(carry.replace(states=[{"h": wide}, states[1]]), wanted)
    assert_equal(UNEVEN.initialize_carry(3, states=states).states, states)
    mixed = filled(rnnkit.RNN([rnnkit.GRUCell(4), rnnkit.LSTMCell(4)]), (3,))
    assert mixed.h.shape == (2, 3, 4)
    with pytest.raises(ValueError, match=r"carry\.states"):
        _ = mixed.c


def test_a_spatial_carry_takes_its_sizes_from_whatever_is_given():
    carry = filled(SPATIAL, (2,))
    for given in ({"states": carry.states}, {"h": [None, *(state["h"] for state in carry.states[1:])]}):
        assert_same(SPATIAL.initialize_carry(2, **given).states[3]["h"], carry.states[3]["h"])
    for given in ({}, {"like": np.zeros((2, 3))}):
        with pytest.raises(ValueError, match="spatial axes"):
            SPATIAL.initialize_carry(2, **given)


def test_a_part_keeps_its_name_beside_a_method_of_that_name():
    carry = filled(rnnkit.RNN(Memory(4)), (2,))
    assert_same(carry.where, carry.states[0]["where"][None])
    assert_same(rnnkit.Carry.where(carry, [0, 0], carry.take([1, 0])), carry.take([1, 0]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda carry: carry.take([3]), ValueError, "3 rows, but holds 3"),
        (lambda carry: carry.take(jnp.array([-4])), ValueError, "holds -4"),
        (lambda carry: carry.take([True, False, True]), TypeError, "integers"),
        (lambda carry: carry.take(0).take(0), ValueError, "batch axis"),
        (lambda carry: carry.where([True], carry), ValueError, r"flags.*\(3,\)"),
        (lambda carry: carry.where([0, 1, 2], carry), ValueError, "flags.*holds 2"),
        (lambda carry: carry.where([0, 1, 1], carry.take(0)), ValueError, r"other\.states\[0\].*broadcast"),
        (lambda carry: carry.where([0, 1, 1], 0), TypeError, "other must be a Carry"),
        (lambda carry: carry.broadcast((3, 2)), ValueError, r"\(3,\).*\(3, 2\)"),
        (lambda carry: carry.merge_directions(), ValueError, "bidirectional"),
        (lambda carry: carry.merge_directions("max"), ValueError, "merge must be"),
        (lambda carry: carry.replace(h=np.zeros((2, 3, 4))), ValueError, r"list.*carry\.states"),
        (lambda carry: carry.replace(h=[None, np.zeros((3, 4))]), ValueError, r"h\[1\].*\(3, 2\)"),
        (lambda carry: carry.replace(states=carry.states[:1]), TypeError, "2 dicts"),
    ],
)
def test_a_carry_refuses(call, error, message):
    with pytest.raises(error, match=message):
        call(filled(UNEVEN, (3,)))
