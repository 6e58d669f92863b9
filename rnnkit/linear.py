"""The linear recurrence `h' = a * h + b` on given arrays, as a cell that a layer runs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Inexact, Integer, Num

from rnnkit.cells import Cell, Gates, Ops, State, Weight, Weights
from rnnkit.cells.forms import Form
from rnnkit.core import validation
from rnnkit.core.precision import common_dtype
from rnnkit.core.validation import Lists
from rnnkit.layers import RNN


@dataclasses.dataclass(frozen=True)
class _LinearCell(Cell):
    """Its input is `b`, and `a` is a side input or a weight. A complex array comes and goes as two halves."""

    is_complex: bool
    a_varies: bool

    @property
    def form(self) -> Form:
        return Form((self.features,), self.is_complex)

    def initial_state(self) -> dict[str, complex]:
        return {"h": 0j} if self.is_complex else {}

    def output_features(self) -> int:
        return self.form.width

    def side_features(self) -> dict[str, int]:
        return {"a": self.form.width} if self.a_varies else {}

    def weights(self, in_features: int) -> dict[str, Weight]:
        return {} if self.a_varies else {"a": Weight("elementwise", (self.form.width,))}

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        b, a = map(self.form.restore, (*inputs, *vectors.values()))
        return {"h": a * state["h"] + b}

    def output(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> Array:
        return self.form.flatten(state["h"])


def linear_scan(
    a: Num[ArrayLike, "*batch time features"] | Num[ArrayLike, " features"] | Lists,
    b: Num[ArrayLike, "*batch time features"] | Lists,
    initial: Num[ArrayLike, "*batch features"] | Lists | None = None,
    seq_lengths: Integer[ArrayLike, "*batch"] | Lists | None = None,
    mask: Bool[ArrayLike, "*batch time"] | Lists | None = None,
    resets: Bool[ArrayLike, "*batch time"] | Lists | None = None,
    reverse: bool = False,
    time_major: bool = False,
    *,
    implementation: str | None = None,
) -> tuple[Inexact[Array, "*batch features"], Inexact[Array, "*batch time features"]]:
    """Runs `h' = a * h + b` over time. Nothing is divided by `a`, so it may be zero, negative or complex.

    Args:
        a: The shape of `b`, or `[F]` for the same factors at every step.
        b: `[*batch, T, F]`, real or complex, with any number of batch axes.
        initial: `[*batch, F]`, the state before the first step. By default zeros.
        seq_lengths: `[*batch]`. Steps from here on are padding. Traced values are clamped to `[0, T]`.
        mask: `[*batch, T]`, true at real steps. Other steps output 0 and leave the state untouched.
        resets: `[*batch, T]`, true where a new segment starts. It starts from zero, not from `initial`.
        reverse: Runs from the last step to the first. Outputs still line up with inputs.
        time_major: T is the first axis of `a`, `b`, `mask`, `resets` and the outputs.
        implementation: As for a layer. None picks the CPU kernels, or on an accelerator `"parallel"`.

    Returns:
        The last state, in float32 or wider like a layer's, and `h` after every step, in the type of `a` and
        `b` together. Both are complex if `a`, `b` or `initial` is.
    """
    validation.check_flag("reverse", reverse)
    validation.check_flag("time_major", time_major)
    factors, terms = (validation.real_array(name, x, or_complex=True) for name, x in (("a", a), ("b", b)))
    shape, time_axis = terms.shape, 0 if time_major else terms.ndim - 2
    if len(shape) < 2 or shape[-1] == 0:
        raise ValueError(f"b must have shape [*batch, T, F] with F at least 1, but has shape {shape}")
    if factors.shape not in (shape, shape[-1:]):
        raise ValueError(
            f"a must have shape {shape}, that of b, or {shape[-1:]}, but has shape {factors.shape}. "
            "Spread other factors with jnp.broadcast_to."
        )
    if initial is not None:
        initial = validation.real_array("initial", initial, or_complex=True)
        expected = validation.without(shape, time_axis)
        validation.check_shape("initial", jnp.shape(initial), expected, f"that of b {shape} without time")
    flags = {
        "seq_lengths": validation.lengths(seq_lengths, terms, time_axis),
        "mask": validation.step_flags("mask", mask, terms),
        "resets": validation.step_flags("resets", resets, terms),
    }
    return _run(bool(reverse), bool(time_major), implementation, factors, terms, initial, flags)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    reverse: bool,
    time_major: bool,
    implementation: str | None,
    a: Array,
    b: Array,
    initial: Array | None,
    flags: dict[str, Any],
) -> tuple[Array, Array]:
    is_complex = any(jnp.iscomplexobj(array) for array in (a, b, initial))
    cell = _LinearCell(b.shape[-1], is_complex, a_varies=a.ndim > 1)
    dtype = common_dtype(a.real, b.real, jnp.float32(0) if is_complex else None)
    a, b = (cell.form.flatten(array).astype(dtype) for array in (a, b))
    rnn = RNN(cell, reverse=reverse, dtype=dtype, implementation=implementation)
    weights, side_inputs = ({}, {"a": a}) if cell.a_varies else ({"a": a}, {})
    batch_shape = b.shape[1:-1] if time_major else b.shape[:-2]
    carry, hs = rnn.apply(
        {"layer_0": {"forward": weights}},
        b,
        side_inputs=side_inputs,
        initial_carry=None if initial is None else rnn.initialize_carry(batch_shape, h=initial[None]),
        time_major=time_major,
        **flags,
    )
    return carry.states[0]["h"], cell.form.restore(hs)
