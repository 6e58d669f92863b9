"""The two passes as calls of their kernels. Every array has a leading axis of members, and one batch axis."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks
from rnnkit.backends.native import plan
from rnnkit.backends.native.codegen import compiler, layout, matrices, narrow, threads, tracing
from rnnkit.backends.native.codegen.backward import BackwardKernel
from rnnkit.backends.native.codegen.builder import Code, Target
from rnnkit.backends.native.codegen.forward import ForwardKernel
from rnnkit.backends.native.codegen.kernel import Kernel, Scratch
from rnnkit.backends.native.codegen.tracing import Signature, width
from rnnkit.backends.native.codegen.windows import RECORD, Slot
from rnnkit.core.precision import cast

T = TypeVar("T")
Kept = tuple[Array, dict[str, Array]]
"""The residuals of each real step, and the state at the start of each window. They are the bits of floats,
as integers, so that `jax_debug_nans` ignores what padding leaves unwritten."""


def signature(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Signature:
    """The arrays have an axis of members."""
    # The loops around the step do these, or they only steer the choice of path. Calls that differ in nothing
    # else share their code.
    around = (
        "reverse",
        "use_bias",
        "draws_masks",
        "named_path",
        "resets",
        "truncate_every",
    )
    defaults = {name: getattr(Recurrence, name) for name in around}
    product = dataclasses.replace(recurrence.matmul, precision=None)
    weights = operands.matrices | operands.vectors
    return Signature(
        dataclasses.replace(recurrence, matmul=product, time_axis=0, **defaults),
        0 if operands.kernel is None else operands.kernel.shape[-1],
        operands.bias is not None,
        tuple(raw.shape[-1] for raw in operands.raw),
        tuple(sorted((name, weight.shape[1:]) for name, weight in weights.items())),
        masks.zoneout_keep is not None,
        recurrence.return_states and masks.mask is not None,
    )


class Call(NamedTuple):
    """A layer's arrays, or their types."""

    recurrence: Recurrence
    members: int
    operands: Operands
    masks: StepMasks

    def interval(self) -> int:
        """The steps between the states that the forward pass should keep."""
        sizes = self._sizes()
        can_plan = all(isinstance(n, int) for n in sizes) and sizes.members and sizes.rows
        return plan.interval(sizes, pool_size()) if can_plan else sizes.steps

    def forward_types(self, interval: int) -> tuple[PyTree, PyTree]:
        """Those of the results and of `Kept`. With an `interval` of 0, nothing is kept."""
        (members, steps, rows, in_features, *_), operands = self._sizes(), self.operands
        step, xs = tracing.trace(self._signature()), operands.xs
        widths = {name: form.width for name, form in self.recurrence.forms.items()}
        if (given := {name: part.shape[-1] for name, part in operands.state.items()}) != widths:
            raise ValueError(f"the cell's state has the widths {widths}, but the given one has {given}")
        if operands.kernel is not None and xs.shape[-1] != in_features:
            raise ValueError(
                f"the kernel has {in_features} rows, but the inputs have {xs.shape[-1]} features"
            )
        if operands.bias is not None and operands.bias.shape[1:] != (self._signature().gates,):
            raise ValueError(f"the bias has the shape {operands.bias.shape[1:]}, unlike the kernel's columns")

        def state(*leading: int, dtype: DTypeLike = np.float32) -> dict[str, Any]:
            return {name: _array(members, *leading, width, dtype=dtype) for name, width in widths.items()}

        ys = _array(members, *xs.shape[1:3], width(step.program.output))
        results = state(rows), self.recurrence.outputs(state(*xs.shape[1:3]), ys)
        if not interval:
            return results, None
        residuals = _array(members, rows, steps, sum(map(width, step.residuals)), dtype=np.uint32)
        return results, (residuals, state(rows, -(-steps // interval), dtype=np.uint32))

    def forward(self, interval: int) -> tuple[Results, Kept | None]:
        step = layout.forward(self._signature(), self._can_pair(), interval > 0)
        schedule, projects = self._plan(interval, backward=False), self.operands.kernel is not None
        types = self.forward_types(interval)
        types = jax.eval_shape(self._with_narrow_outputs, types[0]), types[1]
        results, kept = self._run(ForwardKernel, step, schedule, projects, (), types)
        return cast(results, np.float32), kept

    def backward(self, interval: int, kept: Kept, d_results: Results, types: Any) -> Operands:
        """`types` are those of the cotangents, with None for each that is not wanted."""
        projects, schedule = self.operands.kernel is not None, self._plan(interval, backward=True)
        d_xs, d_raw = (types.xs, types.sides) if projects else (None, (types.xs, *types.sides))
        d_reset_to = {name: t for name, t in (types.reset_to or {}).items() if t is not None}
        wants = tuple(t is not None for t in d_raw), bool(d_reset_to)
        step = layout.backward(self._signature(), self._can_pair(), *wants)
        used = [name for name, _, _ in step.uses]
        wanted = {
            name: t for name, t in _weights(types).items() if name in used or name not in types.matrices
        }
        partial_sums = {
            name: _array(self.members * (schedule.groups - 1), *t.shape[1:]) for name, t in wanted.items()
        }
        results = (types.state, d_reset_to, d_xs, d_raw), wanted, partial_sums
        (d_state, d_reset_to, d_xs, d_raw), found, _ = self._run(
            BackwardKernel,
            step,
            schedule,
            d_xs is not None,
            (kept, self._with_narrow_outputs(d_results)),
            results,
        )
        matrices = {
            name: found.get(name, t and jnp.zeros(t.shape, t.dtype)) for name, t in types.matrices.items()
        }
        vectors = {name: found.get(name) for name in types.vectors}
        d_kernel, d_bias = (found.get(name) if projects else None for name in ("kernel", "bias"))
        d_xs, *d_sides = (d_xs, *d_raw) if projects else d_raw
        return Operands(d_kernel, d_bias, matrices, vectors, d_state, d_reset_to, d_xs, tuple(d_sides))

    def _narrowed(self, kind: str, arrays: T) -> T:
        """Where the layer has widened 16-bit arrays, XLA drops both conversions."""
        return cast(arrays, self.recurrence.matmul.operand) if kind in self.recurrence.narrow else arrays

    def _with_narrow_outputs(self, results: Results) -> Results:
        history, ys = self.recurrence.output_parts(results[1])
        return results[0], self.recurrence.outputs(history, self._narrowed("outputs", ys))

    def _signature(self) -> Signature:
        return signature(self.recurrence, self.operands, self.masks)

    def _can_pair(self) -> bool:
        return self.recurrence.matmul.operand == jnp.bfloat16 and narrow.can_pair(compiler.host())

    def _sizes(self) -> plan.Sizes:
        operands, given = self.operands, self._signature()
        step, shapes = tracing.trace(given), dict(given.weights)
        steps, rows = operands.xs.shape[1 + self.recurrence.time_axis], operands.some_state.shape[1]
        in_features = 0 if operands.kernel is None else operands.kernel.shape[1]
        windowed, recurrent = (
            sum(math.prod(shapes[dot.name]) for dot in dots)
            for dots in (step.early + step.late, step.recurrent)
        )
        units = given.gates + sum(given.raw) + sum(shapes[dot.name][1] for dot in step.early)
        return plan.Sizes(
            self.members, steps, rows, in_features, units, windowed + in_features * given.gates, recurrent
        )

    def _plan(self, interval: int, backward: bool) -> plan.Plan:
        order = {"time_major": self.recurrence.time_axis == 0, "reverse": self.recurrence.reverse}
        stored, packed = (
            2 if halved else 4 for halved in ("weights" in self.recurrence.narrow, self._can_pair())
        )
        growth = None if self.recurrence.matmul.operand == np.float32 else packed / stored
        return plan.make(
            self._sizes(), pool_size(), interval=interval, backward=backward, growth=growth, **order
        )

    def _run(
        self,
        kernel: type[Kernel],
        step: layout.Layout,
        schedule: plan.Plan,
        projects: bool,
        more: tuple[PyTree, ...],
        results: PyTree,
    ) -> PyTree:
        """Runs a kernel on the operands, the masks and `more`, for `results` of these types.

        Packed copies of the matrices, and working memory, are further results. `projects` tells whether the
        pass multiplies by the input kernel.
        """
        target = compiler.host()._replace(weights=step.format("weights")._replace(pairs=step.paired))
        fields = {"weights": Operands._fields[:4], "xs": ("xs",)}
        narrowed = {
            f: self._narrowed(kind, getattr(self.operands, f)) for kind in fields for f in fields[kind]
        }
        operands = self.operands._replace(**narrowed)
        weights = _weights(operands)

        def packed(name: str) -> jax.ShapeDtypeStruct:
            size = matrices.packed_size(target, *step.terms_and_columns(name, schedule.in_features))
            is_packed = schedule.packs_matrices if name in step.recurrent else schedule.packs_kernel
            copies = min(len(weights[name]), schedule.workers)
            return _array(copies, is_packed * step.blocks(name)[0] * size)

        work = step.before + step.during + step.after
        multiplied = ["kernel"] * projects + [item.name for item in work if isinstance(item, layout.Product)]
        arguments, scratch = (operands, self.masks, *more), _scratch(step, schedule)
        types = results, {name: packed(name) for name in multiplied}, scratch
        leaves, tree = jax.tree.flatten((arguments, types))
        strides = [(leaf.shape[0] != 1) * math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves]
        numbers = np.array([*schedule, *strides], np.int64).view(np.uint32)
        name = _compile(kernel, step, tree, target)
        found = run(name, jax.tree.leaves(types), numbers, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(types), found)[0]


def _scratch(step: layout.Layout, schedule: plan.Plan) -> Scratch:
    def area(rows: int, pitch: int) -> jax.ShapeDtypeStruct:
        """Rounded up, so that no two workers share a cache line."""
        return _array(
            min(schedule.workers, schedule.runs - schedule.packs), math.ceil(rows * pitch / 128) * 32
        )

    rows, entries, pitch = schedule.block_rows, schedule.block_rows * schedule.window, step.memory.pitch
    return Scratch(
        state=area(rows * (len(Slot) if step.backward else Slot.D_STATE), pitch("state")),
        step=area(rows, pitch("step")),
        window=area(entries, pitch("window")),
        fixed=area(1, pitch("fixed")),
        inputs=area(entries, schedule.in_pitch),
        entries=area(entries, 8 * len(RECORD)),
        starts=area(schedule.window + 1, 8),
        latest=area(rows, 8),
    )


def run(name: str, types: list[jax.ShapeDtypeStruct], *arguments: Any) -> Any:
    """The call of a compiled kernel."""
    return jax.ffi.ffi_call(name, types)(*arguments)


@functools.cache
def _compile(kernel: type[Kernel], step: layout.Layout, tree: Any, target: Target) -> str:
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
    """Runs JAX code on the CPU now, even inside a transform: a new thread has no trace or mesh."""

    def on_the_cpu() -> T:
        with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.transfer_guard("allow"):
            return function()

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(on_the_cpu).result()


def _weights(operands: Operands) -> dict[str, Any]:
    weights = {"kernel": operands.kernel, "bias": operands.bias, **operands.matrices, **operands.vectors}
    return {name: weight for name, weight in weights.items() if weight is not None}


def _array(*shape: int, dtype: DTypeLike = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)
