"""What each hint becomes on one CPU device: mostly calls that XLA may not inline.

This leans on how XLA's `ThunkExecutor` and `ComputationKernelEmitter` work. An XLA that works otherwise
runs the same calls in order.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from rnnkit.backends.xla import kernel_limits

# XLA runs up to this many kernels in order. With more ready at once, it gives half to another thread.
_QUEUE = 8


class Part:
    """Some of a jaxpr's results, and only the arguments that they need.

    XLA counts any operand of a call as read, and would copy a buffer that another call writes in place.
    """

    def __init__(self, jaxpr: Jaxpr, wanted: Sequence[bool], args: Sequence[Array]) -> None:
        self.jaxpr, needed = dce_jaxpr(jaxpr, wanted)
        self.args = list(itertools.compress(args, needed))

    def inline(self) -> list[Array]:
        return evaluate(self.jaxpr, *self.args)

    def call(self) -> list[Array]:
        return _call(self.jaxpr, self.args)


Lowering = Callable[..., list[Array]]
"""Takes a part for each of the hint's functions that has results, and gives all those in one list."""


def evaluate(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *args)


def in_short_queues(part: Part) -> list[Array]:
    """Each result is one kernel."""
    queues = [index // _QUEUE for index in range(len(part.jaxpr.outvars))]
    pieces = (Part(part.jaxpr, [queue == n for queue in queues], part.args) for n in sorted(set(queues)))
    return [result for piece in pieces for result in piece.call()]


def row_major(part: Part) -> list[Array]:
    return [with_layout_constraint(array, Layout(tuple(range(array.ndim)))) for array in part.inline()]


def as_one_kernel(part: Part) -> list[Array]:
    """Before JAX 0.12, XLA aborts the process if such a kernel has a parameter that nothing reads.

    So the kernel is only a call that reads them all, and a barrier hides the constants among them.
    """
    if not kernel_limits.fits_one_kernel(part.jaxpr):
        return part.inline()
    inner = jax.make_jaxpr(lambda args: _call(part.jaxpr, args))(part.args).jaxpr
    return _call(inner, lax.optimization_barrier(part.args), xla_cpu_small_call="true")


def side_by_side(*parts: Part) -> list[Array]:
    """XLA plans memory in the order of the data flow, but at run time it waits only for memory that is used.

    So the calls are chained by operands that they ignore. That keeps the first one's arrays clear of the
    second one's scratch memory, and yet leaves all calls ready at once. Empty ones make the queue split.
    """
    if len(parts) == 1:  # Nobody reads the other's results.
        return parts[0].inline()
    first, second = parts

    def both(first_args: list[Array], second_args: list[Array]) -> list[Array]:
        early = link = _call(first.jaxpr, first_args)
        for _ in range(_QUEUE + 1):
            link = _call(None, link[:1])
        late = _call(second.jaxpr, second_args, after=link)
        return _call(None, early + late, after=first_args)

    return _call(jax.make_jaxpr(both)(first.args, second.args).jaxpr, first.args + second.args)


def _call(jaxpr: Jaxpr | None, args: list[Array], after: Sequence[Array] = (), **marks: str) -> list[Array]:
    """With no jaxpr, the call is empty. `after` only orders it. A mark on one result lands on the call."""
    first, *others = _hinted(jaxpr, args, after)
    return [set_xla_metadata(first, inlineable="false", **marks), *others]


@functools.partial(jax.jit, static_argnums=0)
def _hinted(jaxpr: Jaxpr | None, args: list[Array], after: Sequence[Array]) -> list[Array]:
    return args if jaxpr is None else evaluate(jaxpr, *args)
