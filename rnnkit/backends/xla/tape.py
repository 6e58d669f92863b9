"""One backward step, derived from the cell's own update.

The forward step records the result of every `Ops` call. The backward step differentiates the same
update while those calls return what was recorded, so no matmul or activation runs twice. Whatever the
derivative does not read is dead code, and is dropped from the tape.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends import normalization
from rnnkit.backends.interface import Recurrence, StepMasks
from rnnkit.backends.reference import PlainOps
from rnnkit.backends.xla.matmuls import StepMatmuls
from rnnkit.cells import Gates, State, Weights

Use = tuple[int, str]
"""A product's number within its step, and the name of its matrix."""


class Tape(NamedTuple):
    """All that a step saw and computed, for one step or stacked over time."""

    state: State
    """Before the step, and before its reset."""
    inputs: Gates
    products: dict[Use, Gates]
    activations: list[Any]
    """In call order."""


class MatmulTerms(NamedTuple):
    """What the matmuls outside the loop need from a backward step, with no array held twice."""

    d_products: dict[Use, Array]
    rows: dict[Use, Array | None]
    """The left side of each product. None stands for the `h` on the tape."""
    d_last_inputs: Array | None
    """The first input gates may share their cotangent with the first product. These are the others."""

    def d_inputs(self, width: int) -> Array:
        """The cotangent of `x @ kernel + bias`, which has `width` columns."""
        if self.d_last_inputs is not None and self.d_last_inputs.shape[-1] == width:
            return self.d_last_inputs
        d_recurrent = self.d_products[min(self.d_products)]
        if self.d_last_inputs is None:
            return d_recurrent[..., :width]
        shared = width - self.d_last_inputs.shape[-1]
        if d_recurrent.shape[-1] == width:  # One copy, where a slice and a join would make two.
            return lax.dynamic_update_slice_in_dim(d_recurrent, self.d_last_inputs, shared, -1)
        return _join((d_recurrent[..., :shared], self.d_last_inputs))


class Recorder:
    """`Ops` for the forward step."""

    def __init__(self, matmuls: StepMatmuls) -> None:
        self._plain = PlainOps(*matmuls)
        self.products: dict[Use, Gates] = {}
        self.activations: list[Any] = []

    def dot(self, name: str, rows: Array, gates: int) -> Gates:
        use = len(self.products), name
        self.products[use] = self._plain.dot(name, rows, gates)
        return self.products[use]

    def sigmoid(self, x: Array) -> Array:
        return _sigmoid(self.tanh, x)

    def tanh(self, x: Array) -> Array:
        return self._keep(self._plain.tanh(x))

    def relu(self, x: Array) -> Array:
        return self._keep(self._plain.relu(x))

    def normalize(self, x: Array) -> Array:
        return self._keep(normalization.normalize(x))[0]

    def _keep(self, y: Any) -> Any:
        self.activations.append(y)
        return y


def retreat(
    recurrence: Recurrence,
    transposes: StepMatmuls,
    constants: tuple[Weights, State | None],
    entry: Tape,
    now: StepMasks,
    d_updated: State,
) -> tuple[State, Any, MatmulTerms]:
    """Pulls `d_updated` back through one step, to the state and to `constants = (vectors, reset_to)`."""

    def advance(state: State, inputs: Gates, products: dict[Use, Gates], constants: Any) -> Any:
        ops = _Replayer(transposes, products, entry.activations)
        vectors, reset_to = constants
        updated = recurrence.advance(state, inputs, vectors, reset_to, now, ops)
        return updated, {use: None if rows is state["h"] else rows for use, rows in ops.rows.items()}

    _, pull, rows = jax.vjp(advance, entry.state, entry.inputs, entry.products, constants, has_aux=True)
    d_state, d_inputs, d_products, d_constants = pull(d_updated)
    # Both sides of a sum get the very same cotangent: all of an LSTM's gates, and two of a GRU's.
    for d_recurrent in d_products[min(d_products)] if d_products else ():
        if not d_inputs or d_inputs[0] is not d_recurrent:
            break
        d_inputs = d_inputs[1:]
    joined = {use: _join(d_product) for use, d_product in d_products.items()}
    return d_state, d_constants, MatmulTerms(joined, rows, _join(d_inputs) if d_inputs else None)


def unprepare(
    recurrence: Recurrence, products: Array, vectors: Weights, d_inputs: Array
) -> tuple[Array, Weights]:
    """Pulls `d_inputs` back through the cell's `prepare`, to `products = x @ kernel` and to `vectors`."""
    no_matrices = StepMatmuls(recurrence.matmul, {})
    recorder = Recorder(no_matrices)
    recurrence.prepare((products,), vectors, recorder)
    ops = _Replayer(no_matrices, {}, recorder.activations)
    return jax.vjp(lambda p, v: recurrence.prepare((p,), v, ops)[0], products, vectors)[1](d_inputs)


class _Replayer:
    """`Ops` for the backward step: recorded values, with the derivatives of what made them."""

    def __init__(self, transposes: StepMatmuls, products: dict[Use, Gates], activations: list[Any]) -> None:
        self._transposes = transposes
        self._products, self._activations = products, iter(activations)
        self.rows: dict[Use, Array] = {}

    def dot(self, name: str, rows: Array, gates: int) -> Gates:
        use = len(self.rows), name
        self.rows[use] = rows
        multiply, matrices = self._transposes
        return _replay(
            lambda matrix, d: multiply(_join(d), matrix),
            rows,
            self._products[use],
            matrices[name],
        )

    def sigmoid(self, x: Array) -> Array:
        return _sigmoid(self.tanh, x)

    def tanh(self, x: Array) -> Array:
        return self._activation(x, lambda y, d_y: d_y * (1 - y * y))

    def relu(self, x: Array) -> Array:
        return self._activation(x, lambda y, d_y: jnp.where(y > 0, d_y, 0))

    def normalize(self, x: Array) -> Array:
        recorded = next(self._activations)
        return _replay(normalization.pull, x, recorded[0], recorded)

    def _activation(self, x: Array, pull: Callable[[Array, Array], Array]) -> Array:
        y = next(self._activations)
        return _replay(pull, x, y, y)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _replay(pull: Callable[[Any, Any], Any], x: Any, result: Any, saved: Any) -> Any:
    """Stands for an operation that turned `x` into `result`, where `d_x = pull(saved, d_result)`."""
    return result


_replay.defvjp(
    lambda pull, x, result, saved: (result, saved),
    lambda pull, saved, d_result: (pull(saved, d_result), d_result, None),
)


def _sigmoid(tanh: Callable[[Array], Array], x: Array) -> Array:
    """On a CPU, XLA's tanh is faster than its logistic. The absolute error stays below 2e-7."""
    return 0.5 * tanh(0.5 * x) + 0.5


def _join(gates: Gates) -> Array:
    return jnp.concatenate(gates, axis=-1)
