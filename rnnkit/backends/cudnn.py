"""cuDNN's LSTM, through `jax.experimental.rnn`: one call for each layer and direction.

cuDNN is never asked for dropout, whose seed is fixed there. The layer applies its own between calls.
"""

import functools
import math
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from rnnkit.backends import reference
from rnnkit.backends.autodiff.custom_rule import with_backward_pass
from rnnkit.backends.interface import Operands, Recurrence, Refusal, StepMasks
from rnnkit.backends.machine import Machine
from rnnkit.cells import LSTMCell, State
from rnnkit.core import sharding
from rnnkit.core.validation import Shape

MOST_STEPS = 65535
MOST_ELEMENTS = 2**31 - 1  # cuDNN indexes each of its tensors with 32 bits.

Results = tuple[State, Array]
Pullback = Callable[[Results], tuple[Operands]]
"""From `jax.vjp`. It is a pytree, whose leaves are the residuals."""


def refusal(recurrence: Recurrence, shape: Shape, machine: Machine) -> str | None:
    """Why cuDNN cannot run this call here, or None."""
    cell, matmul = recurrence.cell, recurrence.matmul
    if type(cell) is not LSTMCell:
        return f"JAX offers only cuDNN's LSTM, and this cell is a {type(cell).__name__}"
    if options := recurrence.options("forget_bias"):
        return f"JAX's cuDNN call has no {' and no '.join(options)}"
    if not matmul.operand == matmul.accumulator == np.float32:
        got = f"{matmul.operand} operands and {matmul.accumulator} state"
        return f"JAX offers cuDNN only in float32, and this call has {got}"
    if matmul.asks_for_highest() is None:
        return f"cuDNN multiplies in TF32 or float32, and has no precision {matmul.precision!r}"
    if not all(isinstance(size, int) for size in shape):
        return f"cuDNN needs known sizes, and the input has the symbolic shape {shape}"
    if axes := sharding.manual_axes():
        return f"JAX's cuDNN call does not support shard_map or pmap (here over {axes})"
    if machine.compute_capability is None:
        return f"it needs an NVIDIA GPU, and the default device's platform is {machine.platform}"
    if not (machine.cudnn_version and machine.compute_capability):
        return f"cuDNN's version or the GPU's compute capability could not be read, in {machine}"
    if machine.cudnn_version < (9,):
        return f"it needs cuDNN 9 or later, and the version loaded is {machine.cudnn_version}"
    if machine.cudnn_version >= (9, 11) and machine.compute_capability < (7, 5):
        return (
            f"cuDNN 9.11 and later need compute capability 7.5, and this GPU has {machine.compute_capability}"
        )
    return None


def run(recurrence: Recurrence, operands: Operands, schedule: StepMasks) -> Results:
    """The final state, and `h` after every real step."""
    plain = functools.partial(reference.run, recurrence)

    def forward(operands: Operands, schedule: StepMasks, taped: bool) -> tuple[Results, Pullback | None]:
        operands, schedule = _refuse_transforms((operands, schedule))
        function = functools.partial(_run_rows, recurrence, mask=schedule.mask)
        if not taped:
            return function(operands), None
        results, pullback = jax.vjp(function, operands)
        # Under a scan, XLA would fuse a second copy of the call with the write that stacks a residual.
        return lax.optimization_barrier((results, _row_major(pullback)))

    def backward(operands: Operands, schedule: StepMasks, pullback: Pullback, d_results: Results) -> Operands:
        pullback, d_results = _with_private_reserve_space(pullback, _refuse_transforms(d_results))
        return _row_major(pullback)(d_results)[0]

    return with_backward_pass(forward=forward, backward=backward, plain=plain)(operands, schedule)


def pack(operands: Operands) -> Array:
    """cuDNN's flat weights. Its gate order is ours; its matrices are transposed, and it adds two biases."""
    zeros = jnp.zeros_like(operands.kernel[0])
    bias = zeros if operands.bias is None else operands.bias
    return jnp.concatenate(
        [operands.kernel.T.ravel(), operands.matrices["recurrent_kernel"].T.ravel(), bias, zeros]
    )


def _run_rows(recurrence: Recurrence, operands: Operands, mask: Array | None) -> Results:
    """Brings the arguments to cuDNN's form, `[rows, T, F]` in the order to run, and the results back."""
    xs = jnp.moveaxis(operands.xs, recurrence.time_axis, -2)
    batch_shape, steps = xs.shape[:-2], xs.shape[-2]
    rows = math.prod(batch_shape)
    if steps > MOST_STEPS:
        raise Refusal("cudnn", f"cuDNN runs at most {MOST_STEPS} steps in one call, and this one has {steps}")
    if (size := max(xs.size, rows * steps * recurrence.cell.features)) > MOST_ELEMENTS:
        raise Refusal(
            "cudnn", f"cuDNN's arrays hold at most {MOST_ELEMENTS} elements, and one here has {size}"
        )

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


def _skipping_masked_steps(lstm: Callable[..., Results], state: State, xs: Array, mask: Array) -> Results:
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


def _lstm(weights: Array, precision: lax.Precision, state: State, xs: Array, lengths: Array) -> Results:
    try:  # Only those who ask for cuDNN depend on this experimental module.
        from jax.experimental.rnn import lstm
    except ImportError as error:
        raise Refusal("cudnn", f"JAX {jax.__version__} lacks jax.experimental.rnn.lstm") from error
    xs, h, c = _row_major((xs, state["h"][None], state["c"][None]))
    hs, h, c = _row_major(
        lstm(xs, h, c, weights, lengths, xs.shape[-1], h.shape[-1], 1, 0.0, False, precision)
    )
    return {"h": h[0], "c": c[0]}, hs


def _row_major(tree: PyTree[Array]) -> PyTree[Array]:
    """Fixes the layout of each sequence and state in the tree, and that of its cotangent.

    cuDNN reads and writes row-major arrays. Before 0.12, JAX does not tell XLA so, and XLA would fold a
    neighbouring transpose into the layout of the call's operands or results.
    """
    from jax.experimental.layout import Layout, with_layout_constraint

    def constrain(leaf: Array) -> Array:
        return with_layout_constraint(jnp.asarray(leaf), Layout((0, 1, 2))) if leaf.ndim == 3 else leaf

    return jax.tree.map(constrain, tree)


def _with_private_reserve_space(pullback: Pullback, d_results: Results) -> tuple[Pullback, Results]:
    """cuDNN's backward pass overwrites the reserve space, a flat residual, and JAX does not tell XLA so.

    Here one element of each flat residual is written back in place. XLA then copies the array if anything
    else will read it, and not otherwise. The barrier keeps XLA from dropping that write, and from sharing it
    between backward passes with different cotangents.
    """
    leaves, tree = jax.tree.flatten(pullback)
    firsts = [leaf[:1] if leaf.ndim == 1 and leaf.dtype == np.float32 else None for leaf in leaves]
    firsts, d_results = lax.optimization_barrier((firsts, d_results))
    leaves = [
        leaf if first is None else lax.dynamic_update_slice(leaf, first, (0,))
        for leaf, first in zip(leaves, firsts, strict=True)
    ]
    return jax.tree.unflatten(tree, leaves), d_results


@jax.custom_jvp
def _refuse_transforms(tree: PyTree[Array]) -> PyTree[Array]:
    """Returns `tree`. Under a transform that JAX's cuDNN call has no rule for, raises with the reason."""
    return _refuse_vmap(tree)


@_refuse_transforms.defjvp
def _(*_: object) -> NoReturn:
    raise Refusal("cudnn", "cuDNN has no second derivatives")


@jax.custom_batching.custom_vmap
def _refuse_vmap(tree: PyTree[Array]) -> PyTree[Array]:
    return tree


@_refuse_vmap.def_vmap
def _(*_: object) -> NoReturn:
    raise Refusal("cudnn", "JAX's cuDNN call does not support vmap; put the mapped axis in the batch")
