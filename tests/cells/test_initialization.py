"""What `init` gives the minGRU, the LRU, the sLSTM and the ConvLSTM, and the options that they refuse."""

import jax
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import KEY, assert_close, assert_equal, normal

ONES = jax.nn.initializers.ones


def weights_of(rnn, in_features):
    return jax.device_get(jax.jit(rnn.init, static_argnums=1)(KEY, in_features))["layer_0"]["forward"]


def test_an_lru_starts_evenly_on_its_ring_with_a_state_as_large_as_its_input():
    options = {"state_size": 2000, "r_min": 0.4, "r_max": 0.9, "max_phase": 1.5}
    module = rnnkit.linen.LRU(2, **options)
    xs = normal(0, 4, 40, 50)
    variables = jax.jit(module.init)(KEY, xs)
    for weights in weights_of(rnnkit.LRU(2, **options), 50), variables["params"]["layer_0"]["forward"]:
        squares, angles = np.exp(-2 * np.exp(weights["nu_log"])), np.exp(weights["theta_log"])
        assert_close(np.quantile(squares, [0, 0.25, 0.5, 0.75, 1]), np.linspace(0.4**2, 0.9**2, 5), 0.04)
        assert_close(np.quantile(angles, [0, 0.25, 0.5, 0.75, 1]), np.linspace(0, 1.5, 5), 0.04)
        assert abs(np.corrcoef(squares, angles)[0, 1]) < 0.1
        assert_close(np.exp(weights["gamma_log"]), np.sqrt(1 - squares))
    carry, _ = module.apply(variables, xs, return_carry=True)
    assert 0.9 < np.mean(abs(carry.h) ** 2) < 1.1


@pytest.mark.parametrize("radius", [0, 1])
def test_a_ring_at_either_limit_has_finite_parameters(radius):
    weights = weights_of(rnnkit.LRU(4, r_min=radius, r_max=radius), 3)
    assert all(np.isfinite(weight).all() for weight in weights.values())
    np.testing.assert_allclose(np.exp(-np.exp(weights["nu_log"])), radius, atol=2e-6)


def test_kernel_init_draws_all_of_an_lrus_matrices():
    weights = weights_of(rnnkit.LRU(1, kernel_init=ONES), 1)
    drawn = [weights[name].item() for name in ("B_re", "B_im", "C_re", "C_im", "D")]
    assert_close(drawn, [0.5**0.5, 0.5**0.5, 1, 1, 1])


@pytest.mark.parametrize(
    "cell", [rnnkit.SLSTMCell(2, forget_bias=3), rnnkit.ConvLSTMCell(2, (3,), forget_bias=3)]
)
def test_the_initializers_and_the_forget_bias_all_count(cell):
    weights = weights_of(rnnkit.RNN(cell, kernel_init=ONES, recurrent_kernel_init=ONES, bias_init=ONES), 3)
    assert_equal(weights.pop("bias"), np.array([1, 1, 4, 4, 1, 1, 1, 1]))
    assert all((weight == 1).all() for weight in weights.values())


def test_each_block_of_an_slstm_is_orthogonal():
    blocks = weights_of(rnnkit.SLSTM(6, num_heads=2), 1)["recurrent_kernel"].reshape(3, 8, 3)
    assert_close(np.einsum("ibj,ibk->bjk", blocks, blocks), np.tile(np.eye(3), (8, 1, 1)))


def test_a_convlstms_kernels_count_their_window_among_their_inputs():
    weights = weights_of(rnnkit.ConvLSTM(16, (3, 5)), 8)
    assert 0.9 < weights["kernel"].var() * 3 * 5 * 8 < 1.1
    assert_close((weights["recurrent_kernel"] ** 2).sum((0, 1, 2)), np.ones(64))


@pytest.mark.parametrize(
    ("layer", "option"), [(rnnkit.MinGRU, "recurrent_kernel_init"), (rnnkit.LRU, "bias_init")]
)
def test_an_initializer_with_nothing_to_draw_is_pointed_out(layer, option):
    with pytest.warns(UserWarning, match=f"{option} does nothing"):
        layer(4, **{option: ONES})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rnnkit.MinGRU(4, positive=1), "positive must be True or False"),
        (lambda: rnnkit.LRU(4, r_min=0.9, r_max=0.5), "0 <= r_min <= r_max <= 1"),
        (lambda: rnnkit.LRU(4, max_phase=0), "max_phase > 0"),
        (lambda: rnnkit.LRU(4, state_size=0), "state_size must be at least 1"),
        (lambda: rnnkit.SLSTM(4, num_heads=3), "num_heads=3 must divide features=4"),
        (lambda: rnnkit.ConvLSTM(4, 3), "kernel_size needs a size for each spatial axis"),
        (lambda: rnnkit.ConvLSTM(4, (3, 0)), "each kernel_size must be at least 1"),
    ],
)
def test_a_bad_option_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
