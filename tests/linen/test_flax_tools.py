"""Static flags under Linen's transforms, and the tools that wrap a module's methods."""

import flax.linen as nn
import pytest

import rnnkit
from rnnkit import linen
from tests.support.helpers import KEY, assert_close, normal, random_params

XS, PARAMS = normal(0, 2, 5, 3), random_params(rnnkit.GRU(4), 3)


def test_static_flags_given_to_the_constructor_pass_through_transforms():
    variables = {"params": PARAMS}
    expected = rnnkit.GRU(4).apply(PARAMS, XS, time_major=True, return_states=True)
    mapped = nn.vmap(linen.GRU, variable_axes={"params": None}, split_rngs={"params": False})
    assert_close(mapped(4, time_major=True).apply(variables, XS[None])[0], expected[1])
    assert_close(
        nn.remat(linen.GRU)(4, time_major=True, return_carry=True).apply(variables, XS), expected[:2]
    )
    assert_close(nn.jit(linen.GRU)(4, time_major=True, return_states=True).apply(variables, XS), expected)
    overridden = linen.GRU(4, time_major=True).apply(variables, XS, time_major=False)
    assert_close(overridden, rnnkit.GRU(4).apply(PARAMS, XS)[1])
    with pytest.raises(TypeError, match="time_major"):
        linen.GRU(4, time_major=1)


class Model(nn.Module):
    @nn.compact
    def __call__(self, xs):
        layer = linen.GRU(4, name="rnn")
        carry, _ = layer(xs, initial_carry=layer.initialize_carry(2), return_carry=True)
        return layer.step(carry, xs[:, 0])[1]


def test_tools_see_only_the_methods_that_were_called():
    _, state = Model().apply({"params": {"rnn": PARAMS}}, XS, capture_intermediates=lambda *_: True)
    assert set(state["intermediates"]["rnn"]) == {"__call__", "step"}
    options = {"show_repeated": True, "compute_flops": True, "console_kwargs": {"width": 200}}
    table = Model().tabulate(KEY, XS, **options)
    assert all(text in table for text in ("GRU", "[2,5,4]", "Total Parameters: 100"))
