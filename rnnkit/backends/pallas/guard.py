"""The identity, in front of each kernel. It gives the reason where JAX would report a missing rule."""

from collections.abc import Sequence
from typing import Any, NoReturn

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rnnkit.backends.problem import Refusal


def before_kernel(*arrays: Array) -> Sequence[Array]:
    return _guard_p.bind(*arrays)


def _refuse_platform(context: Any, *_: Any) -> NoReturn:
    platforms = ", ".join(context.module_context.platforms)
    raise Refusal("pallas", f"it needs an NVIDIA Hopper GPU, and the program is being compiled for {platforms}")


def _refuse_derivative(*_: Any) -> NoReturn:
    raise Refusal("pallas", "it has no second derivatives inside a scan or a checkpoint")


_guard_p = Primitive("rnnkit_kernel_guard")
_guard_p.multiple_results = True
_guard_p.def_abstract_eval(lambda *types: types)
mlir.register_lowering(_guard_p, lambda _, *values: values, platform="cuda")
mlir.register_lowering(_guard_p, _refuse_platform)
ad.primitive_jvps[_guard_p] = _refuse_derivative
batching.fancy_primitive_batchers[_guard_p] = lambda _, arrays, dims: (before_kernel(*arrays), dims)
