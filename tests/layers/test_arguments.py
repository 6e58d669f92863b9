"""Bad arguments get an error that names the argument, what was expected and what came."""

import collections
import pickle

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import KEY, random_params

RNN = rnnkit.LSTM(4)
PARAMS = random_params(RNN, 2)
XS = np.zeros((3, 6, 2), np.float32)
PAIR = np.zeros((1, 3, 4)), np.zeros((1, 3, 4))


@pytest.mark.parametrize(
    ("keywords", "error", "fragments"),
    [
        ({"mask": np.ones((3, 5), bool)}, ValueError, ["mask", "(3, 6)", "(3, 5)"]),
        ({"mask": np.ones(6, bool)}, ValueError, ["mask", "(3, 6)", "(6,)"]),
        ({"mask": np.full((3, 6), -np.inf)}, ValueError, ["mask", "-inf"]),
        ({"resets": np.ones((6, 3), bool)}, ValueError, ["resets", "(3, 6)", "(6, 3)"]),
        ({"resets": np.full((3, 6), 2)}, ValueError, ["resets", "holds 2"]),
        ({"seq_lengths": [4]}, ValueError, ["seq_lengths", "(3,)", "(1,)"]),
        ({"seq_lengths": 4}, ValueError, ["seq_lengths", "(3,)", "()"]),
        ({"seq_lengths": [1, 7, 2]}, ValueError, ["seq_lengths", "0 to 6", "7"]),
        ({"seq_lengths": jnp.array([1, -1, 2])}, ValueError, ["seq_lengths", "-1"]),
        ({"seq_lengths": [1.0, 2, 3]}, TypeError, ["seq_lengths", "integers"]),
        ({"initial_carry": RNN.initialize_carry(2)}, ValueError, ["initial_carry", "(1, 3, 4)", "(1, 2, 4)"]),
        ({"initial_carry": RNN.initialize_carry(1)}, ValueError, ["initial_carry", "(3, 4)", "(1, 4)"]),
        ({"initial_carry": rnnkit.LSTM(5).initialize_carry(3)}, ValueError, ["(1, 3, 4)", "(1, 3, 5)"]),
        ({"initial_carry": rnnkit.GRU(4).initialize_carry(3)}, ValueError, ["initial_carry", "['c', 'h']"]),
        (
            {"initial_carry": rnnkit.LSTM(4, num_layers=2).initialize_carry(3)},
            ValueError,
            ["1 states", "has 2"],
        ),
        ({"initial_carry": PAIR}, TypeError, ["initial_carry", "tuple", "(1, 3, 4)", "initialize_carry"]),
        ({"reset_to": RNN.initialize_carry(())}, ValueError, ["reset_to", "(1, 3, 4)", "(1, 4)"]),
        ({"example_ids": [0, 1]}, ValueError, ["example_ids", "(3,)", "(2,)"]),
        ({"example_ids": [0, 1, 2**32]}, ValueError, ["example_ids", str(2**32)]),
        ({"key": 0}, TypeError, ["key", "jax.random.key"]),
        ({"key": jax.random.split(KEY, 3)}, ValueError, ["one key", "(3,)"]),
        ({"deterministic": jnp.array(True)}, TypeError, ["deterministic", "static"]),
        ({"xs": np.zeros(2)}, ValueError, ["xs", "(2,)"]),
        ({"xs": np.zeros((3, 6, 5))}, ValueError, ["kernel", "xs of 5 features", "(2, 16)"]),
        ({"xs": np.zeros((3, 6, 2), complex)}, TypeError, ["xs", "complex"]),
        ({"xs": [np.zeros((2, 2)), np.zeros((3, 2))]}, TypeError, ["xs", "padded"]),
        ({"params": {"params": PARAMS}}, ValueError, ['variables["params"]']),
        ({"params": random_params(rnnkit.LSTM(4, num_layers=2), 2)}, ValueError, ["layer_1"]),
        ({"params": random_params(rnnkit.LSTM(4, use_bias=False), 2)}, ValueError, ["bias"]),
        ({"params": jax.tree.map(lambda a: a.astype(int), PARAMS)}, TypeError, ["floats", "int"]),
    ],
)
def test_apply_refuses(keywords, error, fragments):
    RNN.apply(PARAMS, XS)  # What has passed before must not let the next call through.
    with pytest.raises(error) as caught:
        RNN.apply(**{"params": PARAMS, "xs": XS} | keywords)
    assert [fragment for fragment in fragments if fragment not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rnnkit.LSTM(0), ValueError, "features"),
        (lambda: rnnkit.LSTM(4.0), TypeError, "features"),
        (lambda: rnnkit.LSTM(4, num_layers=0), ValueError, "num_layers"),
        (lambda: rnnkit.LSTM(4, bidirectional="no"), TypeError, "bidirectional"),
        (lambda: rnnkit.LSTM(4, bidirectional=True, reverse=True), ValueError, "reverse"),
        (lambda: rnnkit.LSTM(4, input_dropout_rate=1.5), ValueError, "input_dropout_rate"),
        (lambda: rnnkit.LSTM(4, dtype=jnp.int32), ValueError, "dtype"),
        (lambda: rnnkit.LSTM(4, precision="best"), ValueError, "[Pp]recision"),
        (lambda: rnnkit.LSTM(4, kernel_init="zeros"), TypeError, "kernel_init"),
        (lambda: rnnkit.LSTM(4, implementation="fast"), ValueError, "implementation.*'xla'"),
        (lambda: rnnkit.LSTM(4, reset_after=False), TypeError, "reset_after"),
        (lambda: rnnkit.Elman(4, activation="rleu"), ValueError, "activation"),
        (lambda: rnnkit.LSTM(4, param_dtype=None), ValueError, "param_dtype.*None"),
        (lambda: rnnkit.LSTM(4, precision=["high"] * 2), TypeError, "precision"),
        (lambda: RNN.initialize_carry(-1), ValueError, "batch_shape"),
        (lambda: RNN.initialize_carry(2, like=XS), ValueError, r"like.*\(2,\).*\(3,\)"),
        (lambda: rnnkit.RNN(4), TypeError, "cell"),
        (lambda: RNN.init(0, 2), TypeError, "key"),
        (lambda: RNN.init(KEY, XS), TypeError, "in_features"),
        (lambda: RNN.initialize_carry((3,), h=np.zeros((3, 4))), ValueError, r"h .*\(1, 3, 4\).*\(3, 4\)"),
        (lambda: RNN.initialize_carry(KEY), TypeError, "batch_shape"),
        (lambda: rnnkit.GRU(4).initialize_carry((3,), c=PAIR[0]), ValueError, "no 'c'"),
        (lambda: RNN.step(PARAMS, None, XS[:, 0]), TypeError, "carry"),
        (lambda: RNN.step(PARAMS, RNN.initialize_carry(3), XS), ValueError, "carry"),
        (
            lambda: RNN.step(PARAMS, RNN.initialize_carry(3), XS[:, 0], reset=True),
            ValueError,
            r"reset .*\(3,\)",
        ),
        (lambda: rnnkit.LSTM(4, reverse=True).step(PARAMS, None, XS), ValueError, "reverse"),
        (lambda: rnnkit.LSTM(4, bidirectional=True).step(PARAMS, None, XS), ValueError, "bidirectional"),
    ],
)
def test_other_calls_refuse(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_lists_integers_and_float_flags_are_accepted():
    one_hot = np.eye(2, dtype=int)[[0, 1, 1]]
    _, ys = RNN.apply(PARAMS, one_hot.tolist(), resets=jnp.array([0.0, 1.0, 0.0]))
    np.testing.assert_array_equal(ys, RNN.apply(PARAMS, one_hot.astype("f"), resets=[False, True, False])[1])


@pytest.mark.parametrize("container", [tuple, list, collections.deque])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("xs", lambda pair: RNN.apply(PARAMS, pair(XS))),
        ("xs", lambda pair: jax.jit(lambda xs: RNN.apply(PARAMS, pair(xs)))(XS)),
        ("xs", lambda pair: rnnkit.linen.LSTM(4).init(KEY, pair(XS))),
        ("xs", lambda pair: rnnkit.rng.dropout(KEY, pair(XS), 0.5)),
        ("x", lambda pair: RNN.step(PARAMS, RNN.initialize_carry(2), pair(XS[0, 0]))),
        ("mask", lambda pair: RNN.apply(PARAMS, XS[:2], mask=pair(np.ones(6, bool)))),
        ("h", lambda pair: rnnkit.LSTM(4, num_layers=2).initialize_carry(3, h=pair(PAIR[0][0]))),
    ],
)
def test_a_container_of_arrays_is_not_taken_for_an_axis(container, name, call):
    with pytest.raises(TypeError, match=f"{name} must be one array, but is a {container.__name__}"):
        call(lambda array: container([array, array]))


def test_a_layer_that_has_run_still_follows_values_settings_and_containers():
    rnn, wide = rnnkit.LSTM(4, weight_dropout_rate=0.5), XS.astype(np.float64)
    pickled = pickle.dumps(rnn)

    def dtype(params=PARAMS, **keywords):
        return jax.eval_shape(lambda: rnn.apply(params, wide, key=KEY, **keywords))[1].dtype

    assert dtype(seq_lengths=np.array([1, 2, 6])) == np.float32
    with pytest.raises(ValueError, match="holds 7"):
        dtype(seq_lengths=np.array([1, 2, 7]))
    with jax.enable_x64():
        assert dtype() == np.float64
    assert [dtype(flax.core.freeze(PARAMS)) for _ in range(2)] == [np.float32] * 2
    assert len(rnnkit.explain(lambda: [rnn.apply(PARAMS, wide, key=KEY) for _ in range(2)])) == 2
    assert pickle.dumps(rnn) == pickled
