"""cuDNN's LSTM, through `jax.experimental.rnn`: one call for each layer and direction.

cuDNN is never asked for dropout, whose seed is fixed there. The layer applies its own between calls.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnnkit.backends import reference
from rnnkit.backends.autodiff.custom_rule import with_backward_pass
from rnnkit.backends.interface import Operands, Problem, Recurrence, Refusal, Schedule
from rnnkit.backends.machine import Machine
from rnnkit.cells import LSTMCell, State
from rnnkit.core import sharding


def refusal(problem: Problem, machine: Machine) -> str | None:
    """Why cuDNN cannot run this problem here, or None."""
    if type(problem.cell) is not LSTMCell:
        return f"JAX offers only cuDNN's LSTM, and this cell is a {type(problem.cell).__name__}"
    if options := problem.options():
        return f"JAX's cuDNN call has no {' and no '.join(options)}"
    if not problem.matmul.operand == problem.matmul.accumulator == np.float32:
        got = f"{problem.matmul.operand} operands and {problem.matmul.accumulator} state"
        return f"JAX offers cuDNN only in float32, and this call has {got}"
    if problem.matmul.asks_for_highest() is None:
        return f"cuDNN multiplies in TF32 or float32, and has no precision {problem.matmul.precision!r}"
    if problem.has_resets:
        return "cuDNN cannot reset the state within a sequence"
    if not all(isinstance(size, int) for size in problem.shape):
        return f"cuDNN needs known sizes, and the input has the symbolic shape {problem.shape}"
    if axes := sharding.manual_axes():
        return f"JAX's cuDNN call does not support shard_map or pmap (here over {axes})"
    if machine.compute_capability is None:
        return f"it needs an NVIDIA GPU, and the default device's platform is {machine.platform}"
    if machine.cudnn_version is None or machine.cudnn_version < (9,):
        return f"it needs cuDNN 9 or later, and the version loaded is {machine.cudnn_version}"
    if machine.cudnn_version >= (9, 11) and machine.compute_capability < (7, 5):
        return (
            f"cuDNN 9.11 and later need compute capability 7.5, and this GPU has {machine.compute_capability}"
        )
    return None


def run(recurrence: Recurrence, operands: Operands, schedule: Schedule) -> tuple[State, Array]:
    """The final state, and `h` after every real step."""
    plain = functools.partial(reference.run, recurrence)
    if operands.xs.size == 0:
        return plain(operands, schedule)

    def forward(operands: Operands, schedule: Schedule, taped: bool) -> Any:
        operands, schedule = _refuse_transforms((operands, schedule))
        function = functools.partial(_run_rows, recurrence, mask=schedule.mask)
        return jax.vjp(function, operands) if taped else (function(operands), None)

    def backward(operands: Operands, schedule: Schedule, pull: Any, d_outputs: Any) -> Operands:
        return pull(_refuse_transforms(d_outputs))[0]

    return with_backward_pass(forward=forward, backward=backward, plain=plain)(operands, schedule)


def pack(operands: Operands) -> Array:
    """cuDNN's flat weights. Its gate order is ours; its matrices are transposed, and it adds two biases."""
    zeros = jnp.zeros_like(operands.kernel[0])
    bias = zeros if operands.bias is None else operands.bias
    return jnp.concatenate(
        [operands.kernel.T.ravel(), operands.matrices["recurrent_kernel"].T.ravel(), bias, zeros]
    )


def _run_rows(recurrence: Recurrence, operands: Operands, mask: Array | None) -> tuple[State, Array]:
    """Brings the arguments to cuDNN's form, `[rows, T, F]` in the order to run, and the results back."""
    xs = jnp.moveaxis(operands.xs, recurrence.time_axis, -2)
    batch_shape, steps = xs.shape[:-2], xs.shape[-2]
    rows = math.prod(batch_shape)

    def in_running_order(array: Array) -> Array:
        return jnp.flip(array, 1) if recurrence.reverse else array

    xs = in_running_order(xs.reshape(rows, steps, -1))
    state = {name: part.reshape(rows, -1) for name, part in operands.state.items()}
    # HIGH is TF32, which is also what XLA's default means on a GPU.
    precision = lax.Precision.HIGHEST if recurrence.matmul.asks_for_highest() else lax.Precision.HIGH
    lstm = functools.partial(_lstm, pack(operands), precision)
    if mask is None:
        state, hs = lstm(state, xs, jnp.full(rows, steps, np.int32))
    else:
        state, hs = _skipping_masked_steps(lstm, state, xs, in_running_order(mask.reshape(steps, rows).T))
    hs = jnp.moveaxis(in_running_order(hs).reshape(*batch_shape, steps, -1), -2, recurrence.time_axis)
    return {name: part.reshape(*batch_shape, -1) for name, part in state.items()}, hs


def _skipping_masked_steps(lstm: Any, state: State, xs: Array, mask: Array) -> tuple[State, Array]:
    """cuDNN knows only lengths, so each row's real steps are moved to its front, and back afterwards."""
    order = jnp.argsort(~mask, axis=1, stable=True)
    lengths = mask.sum(1, dtype=np.int32)
    within = (jnp.arange(mask.shape[1])[None] < lengths[:, None])[..., None]

    def permute(array: Array, order: Array) -> Array:
        # With unique indices, the gradient needs no atomic additions.
        return array.at[jnp.arange(len(order))[:, None], order].get(
            unique_indices=True, mode="promise_in_bounds"
        )

    # The selects keep whatever cuDNN leaves in padding out of both passes. It fails on an empty row, so
    # that runs for one step, which is thrown away.
    final, hs = lstm(state, jnp.where(within, permute(xs, order), 0), jnp.maximum(lengths, 1))
    final = {name: jnp.where(lengths[:, None] > 0, final[name], state[name]) for name in state}
    return final, permute(jnp.where(within, hs, 0), jnp.argsort(order, axis=1))


def _lstm(weights: Array, precision: Any, state: State, xs: Array, lengths: Array) -> tuple[State, Array]:
    from jax.experimental import rnn  # Only those who ask for cuDNN depend on this experimental module.

    h, c = state["h"][None], state["c"][None]
    hs, h, c = rnn.lstm(xs, h, c, weights, lengths, xs.shape[-1], h.shape[-1], 1, 0.0, False, precision)
    return {"h": h[0], "c": c[0]}, hs


@jax.custom_jvp
def _refuse_transforms(tree: Any) -> Any:
    """The identity. It gives the reason where JAX would report a missing rule for its cuDNN primitive."""
    return _refuse_vmap(tree)


@_refuse_transforms.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise Refusal("cudnn", "cuDNN has no second derivatives")


@jax.custom_batching.custom_vmap
def _refuse_vmap(tree: Any) -> Any:
    return tree


@_refuse_vmap.def_vmap
def _(size: int, mapped: Any, tree: Any) -> Any:
    raise Refusal("cudnn", "JAX's cuDNN call does not support vmap; put the mapped axis in the batch")
