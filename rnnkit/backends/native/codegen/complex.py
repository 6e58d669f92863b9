"""Rewrites complex arrays as the expressions of their real and imaginary parts."""

from typing import Any, NamedTuple

import numpy as np

from rnnkit.backends.autodiff.graph import Value
from rnnkit.backends.native.codegen.expressions import IDENTITIES, MOVES, Expressions, Pieces
from rnnkit.backends.native.host import Unsupported

_ON_EACH_PART = *MOVES, *IDENTITIES, "add", "add_any", "sub", "neg", "select_n", "reduce_sum"


class Complex(NamedTuple):
    real: Pieces
    imag: Pieces


class ComplexExpressions(Expressions):
    def constant(self, value: Value) -> Any:
        if value.type.dtype.kind != "c":
            return super().constant(value)
        return Complex(*(self.numbers(part(value.constant)) for part in (np.real, np.imag)))

    def apply(self, equation: Any, *operands: Any) -> Any:
        name, made = equation.primitive.name, equation.outvars[0].aval
        if made.dtype.kind != "c" and not any(isinstance(operand, Complex) for operand in operands):
            return super().apply(equation, *operands)
        if name in _ON_EACH_PART:
            each = ([getattr(x, part, x) for x in operands] for part in Complex._fields)
            real, imag = (Expressions.apply(self, equation, *some) for some in each)
            return [*map(Complex, real, imag)] if equation.primitive.multiple_results else Complex(real, imag)
        zero, one = (self.numbers(np.full(made.size, number)) for number in (0, 1))
        parts = ([getattr(x, "real", x) for x in operands], [getattr(x, "imag", zero) for x in operands])
        if name == "convert_element_type" and made.dtype in (np.float32, np.complex64):
            return parts[0][0] if made.dtype == np.float32 else Complex(parts[0][0], parts[1][0])
        if name == "complex":
            return Complex(*self.broadcast(equation, operands))
        x, *others = map(Complex, *(self.broadcast(equation, some) for some in parts))
        match name:
            case "real" | "imag":
                return getattr(x, name)
            case "conj":
                return self._conjugate(x)
            case "mul":
                return self._times(x, *others)
            case "div":
                return self._times(x, self._inverse(*others))
            case "abs":
                size, unit = self._scaled(x)
                return self.map("mul", size, self.map("sqrt", self._squared_size(unit)))
            case "exp":
                size = self.map("exp", x.real)
                return Complex(*(self.map("mul", size, self.map(rule, x.imag)) for rule in ("cos", "sin")))
            case "integer_pow":
                base, result = x if equation.params["y"] > 0 else self._inverse(x), Complex(one, zero)
                for _ in range(abs(equation.params["y"])):
                    result = self._times(result, base)
                return result
            case "eq":
                halves = (self.map("eq", *pair, is_bool=True) for pair in zip(x, *others, strict=True))
                return self.map("and", *halves, is_bool=True)
        raise Unsupported(f"the kernels have no rule for the primitive {name} on complex numbers")

    def _conjugate(self, x: Complex) -> Complex:
        return Complex(x.real, self.map("neg", x.imag))

    def _times(self, x: Complex, y: Complex) -> Complex:
        (real, crossed), (other_crossed, imag) = ([self.map("mul", a, b) for b in y] for a in x)
        return Complex(self.map("sub", real, imag), self.map("add", crossed, other_crossed))

    def _squared_size(self, x: Complex) -> Pieces:
        return self.map("add", *(self.map("square", part) for part in x))

    def _scaled(self, x: Complex) -> tuple[Pieces, Complex]:
        """A size, and `x` divided by it, whose square can neither overflow nor vanish."""
        size = self.map("larger_size", *x)
        return size, Complex(*(self.map("div", part, size) for part in x))

    def _inverse(self, x: Complex) -> Complex:
        size, unit = self._scaled(x)
        divisor = self.map("mul", size, self._squared_size(unit))
        return Complex(*(self.map("div", part, divisor) for part in self._conjugate(unit)))
