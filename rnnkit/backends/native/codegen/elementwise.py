"""JAX's elementwise primitives on vectors.

They use only operations that IEEE 754 defines exactly, so every processor gives the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from rnnkit.backends.native.codegen.builder import FLOAT, INT32, Code, suffix

# The minimax fit of (exp(r) - 1) / r for |r| <= ln(2) / 2, highest power first. Its error is below 1.4e-8.
_EXPM1 = 0.0013882518, 0.008366538, 0.0416672, 0.16666543, 0.49999997, 1.0
_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
# With t = 1 / (1 + x / 2), the fit of log(erfc(x) * exp(x * x) / t) in powers of t - 1/2, for x up to 10.5.
_ERFC = [0.14879115, -0.03228707, -0.26209915, 0.10898543, 0.27924228]
_ERFC += [-0.15766443, -0.3750575, 0.1893663, 1.3452854, -0.67179406]
_ONE_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041F  # Times 2**197.
_DOUBLE = ir.DoubleType()
_ROUNDER = 1.5 * 2**23 + 127  # Adding this rounds to an integer, and leaves that plus 127 in the low bits.


def _method(instruction: str, *settings: str, reflected: bool = False) -> Callable[["Vector", Any], "Vector"]:
    def apply(self: "Vector", other: Any) -> "Vector":
        operands = (self.value, self.like(other).value)[:: -1 if reflected else 1]
        name = instruction if self.is_float else instruction.removeprefix("f")
        return Vector(self.code, getattr(self.code.emit, name)(*settings, *operands))

    return apply


class Vector:
    """Floats, 32-bit integers or booleans of the generated code."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code, self.value, self.is_float = code, value, value.type.element in (FLOAT, _DOUBLE)

    __add__ = __radd__ = _method("fadd")
    __mul__ = __rmul__ = _method("fmul")
    __sub__, __rsub__ = _method("fsub"), _method("fsub", reflected=True)
    __truediv__, __rtruediv__ = _method("fdiv"), _method("fdiv", reflected=True)
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_method, ("and_", "or_", "xor", "shl", "ashr"))
    __lt__, __le__, __gt__, __ge__, equals = (
        _method("fcmp_ordered", r) for r in ("<", "<=", ">", ">=", "==")
    )
    differs = _method("fcmp_unordered", "!=")

    def like(self, other: "Vector | float") -> "Vector":
        """`other`, with a number spread over a vector of this type."""
        kind = self.value.type
        return other if isinstance(other, Vector) else Vector(self.code, kind(kind.element(other)))

    def call(self, intrinsic: str, *others: "Vector | float") -> "Vector":
        kind, operands = self.value.type, (self.like(operand).value for operand in (self, *others))
        return Vector(self.code, self.code.intrinsic(f"llvm.{intrinsic}.{suffix(kind)}", kind, *operands))

    def convert(self, instruction: str, element: ir.Type) -> "Vector":
        kind = ir.VectorType(element, self.value.type.count)
        return Vector(self.code, getattr(self.code.emit, instruction)(self.value, kind))

    def reinterpret(self) -> "Vector":
        """The same bits as integers, or as floats."""
        return self.convert("bitcast", INT32 if self.is_float else FLOAT)

    def fma(self, factor: "Vector | float", term: "Vector | float") -> "Vector":
        return self.call("fma", factor, term)

    def replace(self, where: "Vector", by: "Vector | float") -> "Vector":
        return Vector(self.code, self.code.emit.select(where.value, self.like(by).value, self.value))

    def clip(self, low: float | None, high: float) -> "Vector":
        """NaN stays NaN."""
        clipped = self.replace(self > high, high)
        return clipped if low is None else clipped.replace(clipped < low, low)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    return functools.reduce(lambda total, term: total.fma(x, term), coefficients[1:], x.like(coefficients[0]))


def _split_exponential(x: Vector, sign: int = 1) -> tuple[Vector, Vector, Vector]:
    """`(r, p, e)` with `exp(sign * x) = (1 + r * p) * 2**(e - 127)`. Only the low 22 bits of `e` count."""
    rounded = x.fma(sign / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x if sign > 0 else _negate(x)))
    return r, _polynomial(r, _EXPM1), rounded.reinterpret()


def _power_of_two(exponent: Vector) -> Vector:
    return (exponent << 23).reinterpret()


def _negate(x: Vector) -> Vector:
    return Vector(x.code, x.code.emit.fneg(x.value))


def _exp(x: Vector) -> Vector:
    r, p, exponent = _split_exponential(x.clip(-104, 89))
    # The power is applied in two halves, since it may lie just outside the range of floats.
    n = ((exponent << 10) >> 10) - 127
    return r.fma(p, 1) * _power_of_two((n >> 1) + 127) * _power_of_two(n - (n >> 1) + 127)


def _small_expm1(x: Vector) -> Vector:
    r, p, exponent = _split_exponential(x)
    scale = _power_of_two(exponent)
    return (r * p).fma(scale, scale - 1)


def _sigmoid(x: Vector) -> Vector:
    r, p, exponent = _split_exponential(x.clip(-88, 30), sign=-1)
    return 1 / r.fma(p, 1).fma(_power_of_two(exponent), 1)


def _tanh(x: Vector) -> Vector:
    size = x.call("fabs").clip(None, 10)
    growth = _small_expm1(size + size)
    return (growth / (growth + 2)).call("copysign", x)


def _log(x: Vector) -> Vector:
    # x = m * 2**n with m from sqrt(1/2) to sqrt(2), and log(m) = 2 * atanh((m - 1) / (m + 1)).
    n = (x.reinterpret() - int(np.float32(0.5**0.5).view(np.int32))) >> 23
    m = (x.reinterpret() - (n << 23)).reinterpret()
    s, count = (m - 1) / (m + 1), n.convert("sitofp", FLOAT)
    log_m = (s * s * s).fma(_polynomial(s * s, (2 / 9, 2 / 7, 2 / 5, 2 / 3)), s + s)
    result = count.fma(_LN2_HIGH, count.fma(_LN2_LOW, log_m))
    return x.replace(x < math.inf, result).replace(x <= 0, -math.inf).replace(x < 0, math.nan)


def _log1p(x: Vector) -> Vector:
    whole = x + 1
    lost = (x - (whole - 1)) / whole  # What that sum has rounded away, to first order.
    return _log(whole) + x.like(0).replace((whole > 0) & (whole < math.inf), lost)


def _sine(x: Vector, phase: float) -> Vector:
    """`sin(x + phase * pi)`. A float times 28 bits of 1 / pi is exact as a double, as is its remainder."""

    def modulo_two(y: Vector) -> Vector:
        return y - 2 * (y * 0.5).call("rint")

    wide = x.convert("fpext", _DOUBLE)
    parts = (math.ldexp(_ONE_OVER_PI & ((2**28 - 1) << shift), -197) for shift in range(168, -1, -28))
    half_turns = sum((modulo_two(wide * part) for part in parts), wide.like(phase))
    whole = half_turns.call("rint")
    rest = (half_turns - whole) * math.pi * (1 - 2 * modulo_two(whole).call("fabs"))
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6, -1, -1)]
    return (rest * _polynomial(rest * rest, series)).convert("fptrunc", FLOAT)


def _erfc(x: Vector) -> Vector:
    size = x.call("fabs").clip(None, 10.5).convert("fpext", _DOUBLE)
    t = 1 / size.fma(0.5, 1)
    exponent = _polynomial(t - 0.5, _ERFC) - size * size
    rounded = exponent.convert("fptrunc", FLOAT)
    tail = _exp(rounded) * t.fma(exponent - rounded.convert("fpext", _DOUBLE), t).convert("fptrunc", FLOAT)
    return tail.replace(x < 0, 2 - tail)


def _erf(x: Vector) -> Vector:
    series = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(10, -1, -1)]
    size = x.call("fabs")
    return (1 - _erfc(size)).call("copysign", x).replace(size < 1, x * _polynomial(x * x, series))


def _round_to_bfloat16(x: Vector) -> Vector:
    bits = x.reinterpret()
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).reinterpret().replace(x.differs(x), x)


def _pair(low: Vector, high: Vector) -> Vector:
    """Two numbers that have been rounded to bfloat16, in the bits of one float."""
    return ((low.reinterpret() >> 16) & 0xFFFF | high.reinterpret() & -0x10000).reinterpret()


RULES: dict[str, Callable[..., Vector]] = {
    **dict.fromkeys(("add", "add_any"), operator.add),
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": _negate,
    "abs": lambda x: x.call("fabs"),
    "sign": lambda x: x.replace(x > 0, 1).replace(x < 0, -1),
    "max": lambda x, y: x.call("maximum", y),
    "min": lambda x, y: x.call("minimum", y),
    "clamp": lambda low, x, high: x.call("maximum", low).call("minimum", high),
    "floor": lambda x: x.call("floor"),
    "ceil": lambda x: x.call("ceil"),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "sqrt": lambda x: x.call("sqrt"),
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "exp": _exp,
    "expm1": lambda x: _small_expm1(x.clip(-20, 20)).replace(x > 20, _exp(x)),
    "log": _log,
    "log1p": _log1p,
    "logistic": _sigmoid,
    "tanh": _tanh,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "erf": _erf,
    "erfc": _erfc,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Vector.equals,
    "ne": Vector.differs,
    "is_finite": lambda x: x.call("fabs") < math.inf,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda x: x ^ 1,
    "select_n": lambda where, if_false, if_true: if_false.replace(where, if_true),
    # The rest are no primitives of JAX.
    "larger_size": lambda x, y: x.call("fabs").call("maximum", y.call("fabs")).call("maximum", 2.0**-126),
    "to_float": lambda x: x.convert("uitofp", FLOAT),
    "pair": _pair,
    "bfloat16": _round_to_bfloat16,
    "float16": lambda x: x.convert("fptrunc", ir.HalfType()).convert("fpext", FLOAT),
}
COSTS = dict.fromkeys(("exp", "expm1", "log", "log1p", "logistic", "tanh"), 16)
COSTS |= {"div": 4, "sqrt": 4, "rsqrt": 8} | dict.fromkeys(("sin", "cos", "erf", "erfc"), 64)
"""Roughly, in instructions. Any other rule counts as one."""
