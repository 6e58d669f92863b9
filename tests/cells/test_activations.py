"""The options `activation`, `gate_activation`, `output_activation` and `clip`."""

import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit import Activation
from rnnkit.cells import activations
from tests.support.helpers import assert_close, normal, random_params, with_gradients

XS = normal(0, 2, 4, 3)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def elu(x, alpha=1):
    return np.where(x > 0, x, alpha * np.expm1(x))


DEFINITIONS = {
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": elu,
    "celu": elu,
    "selu": lambda x: 1.050700987 * elu(x, 1.673263242),
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "exact_gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard_sigmoid": lambda x: (x / 6 + 0.5).clip(0, 1),
    "hard_silu": lambda x: x * (x / 6 + 0.5).clip(0, 1),
    "hard_tanh": lambda x: x.clip(-1, 1),
    "softplus": lambda x: np.logaddexp(x, 0),
    "soft_sign": lambda x: x / (1 + abs(x)),
    "log_sigmoid": lambda x: -np.logaddexp(-x, 0),
    "identity": lambda x: x,
    "exp": np.exp,
    Activation("leaky_relu", 0.3): lambda x: np.maximum(x, 0.3 * x),
    Activation("elu", 0.5): lambda x: elu(x, 0.5),
    Activation("thresholded_relu", 0.5): lambda x: x * (x > 0.5),
    Activation("hard_sigmoid", 0.2, 0.5): lambda x: (x / 5 + 0.5).clip(0, 1),
    Activation("scaled_tanh", 2, 0.5): lambda x: 2 * np.tanh(x / 2),
    Activation("affine", 2, -1): lambda x: 2 * x - 1,
}


class EveryActivation(rnnkit.Cell):
    """Each unit has another activation, so that one kernel holds them all."""

    gates = len(DEFINITIONS)

    def state_features(self):
        return {"h": self.gates}

    def weights(self, in_features):
        return {"kernel": super().weights(in_features)["kernel"]}

    def update(self, state, inputs, vectors, ops):
        cells = [rnnkit.ElmanCell(1, activation=activation) for activation in DEFINITIONS]
        return {"h": jnp.concatenate([c.activate(x, ops) for c, x in zip(cells, inputs, strict=True)], -1)}


def test_every_activation_and_its_slope_follow_the_definition_in_the_native_kernels():
    assert activations.FUNCTIONS.keys() <= DEFINITIONS.keys()
    rnn = rnnkit.RNN(EveryActivation(1), implementation="native")
    xs = np.linspace(-6.9, 7.1, 24, dtype=np.float32)

    @jax.jit
    def values_and_slopes(kernel):
        ys, vjp = jax.vjp(lambda k: rnn.apply({"layer_0": {"forward": {"kernel": k}}}, np.eye(24))[1], kernel)
        return ys, *vjp(jnp.ones_like(ys))

    ys, slopes = map(np.asarray, values_and_slopes(np.tile(xs[:, None], len(DEFINITIONS))))
    x = xs.astype(np.float64)
    for unit, f in enumerate(DEFINITIONS.values()):
        assert_close((ys[:, unit], slopes[:, unit]), (f(x), (f(x + 1e-6) - f(x - 1e-6)) / 2e-6))


@pytest.mark.parametrize(
    "cell",
    [
        rnnkit.LSTMCell(
            4, activation="relu", gate_activation="hard_sigmoid", output_activation="elu", clip=1
        ),
        rnnkit.GRUCell(4, activation=lambda x: x * jnp.tanh(x), gate_activation="soft_sign"),
    ],
    ids=["lstm", "gru"],
)
def test_every_cpu_path_gives_the_same_outputs_and_gradients(cell):
    def results(implementation):
        rnn = rnnkit.RNN(cell, implementation=implementation)
        return with_gradients(lambda p: rnn.apply(p, XS, seq_lengths=[4, 2]))(random_params(rnn, 3))

    assert_close([results("native"), results("xla")], [results("reference")] * 2)


@pytest.mark.parametrize("implementation", ["pallas", "cudnn"])
@pytest.mark.parametrize("option", ["activation", "gate_activation", "output_activation", "clip"])
def test_the_gpu_kernels_refuse_each_option_by_name(option, implementation):
    rnn = rnnkit.LSTM(4, implementation=implementation, **{option: 2.0 if option == "clip" else "relu"})
    with pytest.raises(ValueError, match=f"no {option}\\."):
        rnn.apply(random_params(rnn, 3), XS)


def test_cells_with_the_same_maths_are_equal_and_can_be_pickled():
    spelled = rnnkit.LSTMCell(
        4, activation=jnp.tanh, gate_activation=jax.nn.sigmoid, output_activation="tanh"
    )
    assert spelled == rnnkit.LSTMCell(4)
    cells = [rnnkit.GRUCell(4, gate_activation=activation) for activation in DEFINITIONS]
    assert len(set(cells)) == len(cells)
    assert set(pickle.loads(pickle.dumps(cells))) == set(cells)
    assert dataclasses.replace(cells[0], gate_activation="swish").gate_activation == "silu"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rnnkit.GRU(4, gate_activation="sigmiod"), "gate_activation.*one of 'sigmoid'.*'sigmiod'"),
        (lambda: rnnkit.LSTM(4, activation=None), "activation must be a name"),
        (lambda: rnnkit.LSTM(4, output_activation=1), "output_activation must be a name"),
        (lambda: rnnkit.Elman(4, clip=0), "clip must be positive"),
        (lambda: Activation("hard_sigmoid", 0.2), "beta of hard_sigmoid must be a Python number"),
        (lambda: Activation("elu", 1, 2), "elu takes no beta"),
        (lambda: Activation("tanh", 1), "name must be one of"),
    ],
)
def test_a_faulty_option_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
