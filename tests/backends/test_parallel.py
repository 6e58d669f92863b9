"""When a cell runs parallel in time. tests/cells compares that path with the oracle under every option."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import rnnkit
from rnnkit.backends import Refusal, machine
from rnnkit.cells import LRUCell, MinGRUCell, SLSTMCell
from tests.support.helpers import assert_close, normal, random_params, with_gradients

XS = normal(0, 2, 9, 3)


@dataclasses.dataclass(frozen=True)
class Custom(rnnkit.Cell):
    new_h: object
    gates = 1

    def state_features(self):
        return {"h": self.features, "c": self.features}

    def update(self, state, inputs, vectors, ops):
        return {"h": self.new_h(state["h"], state["c"], inputs[0]), "c": 0.5 * state["c"] + inputs[0]}

    def output(self, state, inputs, vectors, ops):
        return state["h"].real + state["h"].imag


class Complex(Custom):
    def initial_state(self):
        return {"h": 1 + 2j}


@pytest.fixture(params=[machine.Machine("cuda", (9, 0)), machine.Machine("tpu")], ids=["gpu", "tpu"])
def accelerator(request, monkeypatch):
    monkeypatch.setattr(machine, "current", lambda: request.param)


def choice_for(rnn, xs=XS):
    (choice,) = rnnkit.explain(rnn.apply, random_params(rnn, 3), xs)
    return choice


@pytest.mark.parametrize("cell", [MinGRUCell(4), LRUCell(4)], ids=["mingru", "lru"])
def test_an_accelerator_trains_a_linear_cell_with_no_loop_logarithm_or_division(cell, accelerator):
    rnn = rnnkit.RNN(cell)
    assert choice_for(rnn).implementation == "parallel"
    train = with_gradients(lambda params: rnn.apply(params, XS, seq_lengths=[9, 4], resets=XS[..., 0] > 1))
    traced = train.trace(random_params(rnn, 3))
    assert " div " not in str(traced.jaxpr)
    program = traced.lower(lowering_platforms=(machine.current().platform,)).as_text()
    assert "stablehlo.dot_general" in program
    assert "stablehlo.while" not in program
    assert "stablehlo.log " not in program


def test_an_accelerator_runs_linear_scan_in_parallel_and_other_cells_in_a_loop(accelerator):
    assert [choice.implementation for choice in rnnkit.explain(rnnkit.linear_scan, XS, XS)] == ["parallel"]
    assert choice_for(rnnkit.RNN(SLSTMCell(4))).implementation == "xla"
    assert choice_for(rnnkit.RNN(MinGRUCell(4)), XS[:, :1]).implementation == "reference"


def test_a_symbolic_length_takes_a_loop_and_a_symbolic_batch_does_not(accelerator):
    rnn = rnnkit.RNN(MinGRUCell(4))
    params = random_params(rnn, 3)
    for shape, loops in ("2, time, 3", True), ("batch, 9, 3", False):
        xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
        assert ("stablehlo.while" in jax.export.export(jax.jit(rnn.apply))(params, xs).mlir_module()) == loops


def test_a_cpu_takes_it_only_by_name():
    choice = choice_for(rnnkit.RNN(MinGRUCell(4), precision="F32_F32_F32"))  # The kernels refuse this.
    assert choice.implementation == "xla"
    assert "only an accelerator" in choice.passed_over["parallel"]


def roundabout(h, c, x):
    return jnp.where(x > 1, x, -(0.5 * h + (x - h) / (2 + x * x)) * jnp.cos(x) - x)


@pytest.mark.parametrize("cell", [Custom(4, roundabout), Complex(4, roundabout)], ids=["real", "complex"])
def test_every_spelling_of_a_linear_step_gives_the_loops_result(cell):
    params = random_params(rnnkit.RNN(cell), 3)
    rnns = (rnnkit.RNN(cell, zoneout_rate=0.2, implementation=name) for name in ("parallel", "reference"))
    results = (
        with_gradients(lambda p, rnn=rnn: rnn.apply(p, XS, deterministic=True))(params) for rnn in rnns
    )
    assert_close(*results)


@pytest.mark.parametrize(
    ("new_h", "reason"),
    [
        (lambda h, c, x: jnp.tanh(h + x), "its new 'h' passes the state through tanh"),
        (lambda h, c, x: h * (h + x), "through mul"),
        (lambda h, c, x: x / (1 + h), "through div"),
        (lambda h, c, x: jnp.where(h > 0, h, x), "through gt"),
        (lambda h, c, x: jnp.flip(h, -1) + x, "through rev"),
        (lambda h, c, x: h.mean(-1, keepdims=True) + x, "through reduce_sum"),
        (lambda h, c, x: h.astype(jnp.bfloat16).astype(x.dtype) + x, "through convert_element_type"),
        (lambda h, c, x: lax.stop_gradient(h) + x, "passes the state through"),
        (lambda h, c, x: h + c, "its new 'h' reads the state's 'c'"),
        (lambda h, c, x: jax.debug.print("{}", x) or h + x, "has an effect"),
    ],
)
def test_any_other_step_is_refused_with_the_reason(new_h, reason):
    with pytest.raises(Refusal, match=reason):
        choice_for(rnnkit.RNN(Custom(4, new_h), implementation="parallel"))


@pytest.mark.parametrize(
    "new_h",
    [
        lambda h, c, x: h.conj() + x,
        lambda h, c, x: lax.complex(h.imag, h.real),
        lambda h, c, x: lax.complex(h.real, x),
        lambda h, c, x: lax.complex(2 * h.real, 3 * h.imag),
        lambda h, c, x: lax.complex(x * h.real, jnp.sin(x) * h.imag),
        lambda h, c, x: lax.complex(x - h.real, h.imag - x),
        lambda h, c, x: lax.complex(h.real + h.imag, h.imag + h.imag),
        lambda h, c, x: h + h.real,
    ],
)
def test_a_step_that_treats_the_halves_of_a_complex_state_differently_is_refused(new_h):
    with pytest.raises(Refusal, match="passes the state through"):
        choice_for(rnnkit.RNN(Complex(4, new_h), implementation="parallel"))
