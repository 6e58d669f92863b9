"""Training needs no more temporary memory than Flax. The compiler reports it, so nothing is timed."""

import flax.linen as nn
import jax
import pytest

import rnnkit
from tests.support.helpers import KEY


def temporary_bytes(module, shape):
    xs = jax.ShapeDtypeStruct(shape, "float32")
    gradient = jax.jit(jax.grad(lambda variables, xs: (module.apply(variables, xs) ** 2).sum(), (0, 1)))
    return (
        gradient.lower(jax.eval_shape(module.init, KEY, xs), xs)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
    )


LSTMS, GRUS = (rnnkit.linen.LSTM, nn.OptimizedLSTMCell), (rnnkit.linen.GRU, nn.GRUCell)
MORE_SIZES = [
    ((1, 997, 16), 64),
    ((1, 100, 32), 256),
    ((8, 50, 16), 256),
    ((7, 128, 35), 220),
    ((20, 35, 650), 650),
]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("ours", "cell", "shape", "width"),
    [
        (*LSTMS, (32, 128, 128), 128),
        (*GRUS, (7, 192, 35), 220),
        *(
            pytest.param(*pair, *size, marks=pytest.mark.slow)
            for pair in (LSTMS, GRUS)
            for size in MORE_SIZES
        ),
    ],
)
def test_training_needs_no_more_than_flax(ours, cell, shape, width):
    assert temporary_bytes(ours(width), shape) <= temporary_bytes(nn.RNN(cell(width)), shape)
