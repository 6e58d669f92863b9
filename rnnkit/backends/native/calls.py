"""The two passes as calls of their kernels. Every array has a leading axis of members, and one batch axis."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks
from rnnkit.backends.native import plan
from rnnkit.backends.native.codegen import compiler, layout, matmul, threads
from rnnkit.backends.native.codegen.backward import BackwardKernel
from rnnkit.backends.native.codegen.builder import Code, Target
from rnnkit.backends.native.codegen.forward import ForwardKernel
from rnnkit.backends.native.codegen.rows import Scratch
from rnnkit.core.precision import cast

T = TypeVar("T")
Kept = tuple[Array, dict[str, Array]]
"""The residuals of each real step, and the state at the start of each window. They are the bits of floats,
as integers, so that `jax_debug_nans` ignores what padding leaves unwritten."""


def signature(
    recurrence: Recurrence, weights: dict[str, tuple[int, ...]], has_zoneout_masks: bool
) -> layout.Signature:
    """`weights` has the shape of each arranged weight."""
    step_only = Recurrence(
        recurrence.cell,
        dataclasses.replace(recurrence.matmul, precision=None),
        time_axis=0,
        recurrent_dropout_rate=recurrence.recurrent_dropout_rate,
        zoneout_rate=recurrence.zoneout_rate,
        return_states=recurrence.return_states,
    )
    others = tuple(sorted((name, shape) for name, shape in weights.items() if name != "kernel"))
    return layout.Signature(step_only, weights["kernel"][-1], others, has_zoneout_masks)


def signature_of(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> layout.Signature:
    shapes = {name: weight.shape[1:] for name, weight in _weights(operands).items()}
    return signature(recurrence, shapes, masks.zoneout_keep is not None)


def interval(recurrence: Recurrence, operands: Operands, masks: StepMasks, members: int) -> int:
    """The steps between the states that the forward pass keeps."""
    sizes = _sizes(layout.backward(signature_of(recurrence, operands, masks)), recurrence, operands, members)
    return plan.interval(sizes, pool_size()) if all(isinstance(size, int) for size in sizes) else sizes.steps


def kept_shapes(
    recurrence: Recurrence, operands: Operands, masks: StepMasks, members: int, interval: int
) -> Any:
    step = layout.backward(signature_of(recurrence, operands, masks))
    _, steps, rows, *_ = _sizes(step, recurrence, operands, members)
    shapes = {name: (members, rows, -(-steps // interval), width) for name, width in step.widths.items()}
    return _array(members, rows, steps, step.residual_size, dtype=np.uint32), {
        name: _array(*shape, dtype=np.uint32) for name, shape in shapes.items()
    }


def forward(
    recurrence: Recurrence, members: int, operands: Operands, masks: StepMasks, types: PyTree, interval: int
) -> PyTree:
    """`types` are those of the results, and of `Kept` or None."""
    (final, outputs), kept = types
    step = layout.forward(signature_of(recurrence, operands, masks), kept is not None)
    names = ["kernel", *(dot.name for dot in step.program.dots)]
    arguments = _rounded(recurrence, operands), masks
    final, outputs, kept = _call(
        ForwardKernel, step, recurrence, members, interval, arguments, names, lambda _: (final, outputs, kept)
    )
    return (final, outputs), kept


def backward(
    recurrence: Recurrence,
    members: int,
    operands: Operands,
    masks: StepMasks,
    kept: Kept,
    d_results: Results,
    types: Operands,
    interval: int,
) -> Operands:
    """`types` are those of the cotangents, with None for a weight or an input whose own is not wanted."""
    step = layout.backward(signature_of(recurrence, operands, masks))
    used = [dot.name for dot in step.program.dots]
    wanted = {name: t for name, t in _weights(types).items() if name in used or name not in operands.matrices}

    def results(schedule: plan.Plan) -> Any:
        partial_sums = {
            name: _array(members * (schedule.groups - 1), *t.shape[1:]) for name, t in wanted.items()
        }
        return types.state, types.reset_to, types.xs, wanted, partial_sums

    arguments = _rounded(recurrence, operands), masks, kept, d_results
    names = used + ["kernel"] * (types.xs is not None)
    d_state, d_reset_to, d_xs, found, _ = _call(
        BackwardKernel, step, recurrence, members, interval, arguments, names, results
    )
    matrices = {
        name: found.get(name, t and jnp.zeros(t.shape, t.dtype)) for name, t in types.matrices.items()
    }
    vectors = {name: found.get(name) for name in types.vectors}
    return Operands(found.get("kernel"), found.get("bias"), matrices, vectors, d_state, d_reset_to, d_xs)


def _call(
    kernel: Any,
    step: Any,
    recurrence: Recurrence,
    members: int,
    interval: int,
    arguments: Any,
    multiplied: list[str],
    results: Callable[[plan.Plan], PyTree],
) -> PyTree:
    """Runs a kernel, with packed copies of the `multiplied` matrices and working memory as further results."""
    target, weights = compiler.host(), _weights(arguments[0])
    sizes, time_major = _sizes(step, recurrence, arguments[0], members), recurrence.time_axis == 0
    schedule = plan.make(
        sizes,
        pool_size(),
        interval=interval,
        backward=kernel.backward,
        time_major=time_major,
        reverse=recurrence.reverse,
    )

    def packed(name: str) -> jax.ShapeDtypeStruct:
        terms, columns = weights[name].shape[1:][:: -1 if kernel.backward else 1]
        return _array(
            len(weights[name]),
            terms
            * (columns + -columns % matmul.panel_width(target))
            * (schedule.packs_kernel if name == "kernel" else schedule.packs_matrices),
        )

    def area(rows: int, pitch: int) -> jax.ShapeDtypeStruct:
        return _array(schedule.workers, rows * pitch // 4 + -(rows * pitch // 4) % 32)

    rows, entries, pitch = schedule.block_rows, schedule.block_rows * schedule.window, step.memory.pitch
    state = area(rows, pitch("state"))
    scratch = Scratch(
        state,
        area(rows, pitch("step")),
        area(entries, pitch("window")),
        area(entries, schedule.in_pitch),
        area(rows, 8),
        state if kernel.backward else None,
    )
    types = results(schedule), {name: packed(name) for name in multiplied}, scratch
    leaves, tree = jax.tree.flatten((arguments, types))
    strides = [
        0 if leaf.shape[0] == 1 else math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves
    ]
    numbers = np.array([*schedule, *strides], np.int64).view(np.uint32)
    found = run(
        _compile(kernel, step, tree, target), jax.tree.leaves(types), numbers, *jax.tree.leaves(arguments)
    )
    return jax.tree.unflatten(jax.tree.structure(types), found)[0]


def run(name: str, types: list[jax.ShapeDtypeStruct], *arguments: Any) -> Any:
    """The call of a compiled kernel."""
    return jax.ffi.ffi_call(name, types)(*arguments)


@functools.cache
def _compile(kernel: Any, step: layout.Layout, tree: PyTreeDef, target: Target) -> str:
    code = Code(target)
    kernel(code, step, tree)
    return compiler.register(code)


@functools.cache
def pool_size() -> int:
    """The threads that XLA gives a kernel."""
    code = Code(compiler.host())
    threads.define_pool_probe(code)
    probe = jax.jit(jax.ffi.ffi_call(compiler.register(code), _array(dtype=np.int32)))
    return outside_transforms(lambda: int(probe()))


def outside_transforms(function: Callable[[], T]) -> T:
    """Runs JAX code on the CPU now, even while the caller is being traced: a new thread has no trace or mesh."""

    def on_the_cpu() -> T:
        with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.transfer_guard("allow"):
            return function()

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(on_the_cpu).result()


def _sizes(step: layout.Layout, recurrence: Recurrence, operands: Operands, members: int) -> plan.Sizes:
    (_, rows, _), (_, in_features, gates) = operands.state["h"].shape, operands.kernel.shape
    recurrent = sum(math.prod(step.shapes[dot.name]) for dot in step.program.dots)
    return plan.Sizes(
        members, operands.xs.shape[1 + recurrence.time_axis], rows, in_features, gates, recurrent
    )


def _weights(operands: Operands) -> dict[str, Any]:
    weights = {"kernel": operands.kernel, "bias": operands.bias, **operands.matrices, **operands.vectors}
    return {name: weight for name, weight in weights.items() if weight is not None}


def _rounded(recurrence: Recurrence, operands: Operands) -> Operands:
    """The kernels multiply in float32, where a product of two 16-bit numbers is exact."""
    kernel, matrices, xs = cast(
        recurrence.matmul.round((operands.kernel, operands.matrices, operands.xs)), np.float32
    )
    return operands._replace(kernel=kernel, matrices=matrices, xs=xs)


def _array(*shape: int, dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)
