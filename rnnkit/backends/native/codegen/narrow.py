"""Reads and writes the numbers of a 16-bit layer. In registers and in a packed matrix they are 32-bit words.

Those are floats, in which the product of two 16-bit numbers is exact. Some processors multiply and add two
bfloat16 terms in one instruction. For those, a matmul's words are pairs: one term, and the term that comes
half a row later. The same code then runs on half as many terms.
"""

from llvmlite import ir

from rnnkit.backends.native.codegen.builder import FLOAT, INT32, Code, Format, Int, Integer, Target
from rnnkit.backends.native.codegen.elementwise import RULES, Vector

_INT16 = ir.IntType(16)


def can_pair(target: Target) -> bool:
    return target.lanes == 16 and "+avx512bf16" in target.features.split(",")


def load(
    code: Code, address: Int, format: Format, lanes: int, mask: ir.Value | None, second: Integer = 0
) -> ir.Value:
    """One vector of words. The second term of a pair lies `second` bytes after the first."""

    def floats(address: Int) -> Vector:
        if format.size == 4:
            wide = Vector(code, code.load(address, ir.VectorType(FLOAT, lanes), mask))
            return wide if format.dtype == "float32" else RULES[format.dtype](wide)
        bits = Vector(code, code.load(address, ir.VectorType(_INT16, lanes), mask))
        if format.dtype == "float16":
            return bits.convert("bitcast", ir.HalfType()).convert("fpext", FLOAT)
        return (bits.convert("zext", INT32) << 16).reinterpret()

    return (
        RULES["pair"](floats(address), floats(address + second)) if format.pairs else floats(address)
    ).value


def store(code: Code, address: Int, format: Format, value: Vector, mask: ir.Value | None) -> None:
    if format.dtype == "float16":
        value = value.convert("fptrunc", ir.HalfType()).convert("bitcast", _INT16)
    elif format.dtype == "bfloat16":
        value = (RULES["bfloat16"](value).reinterpret() >> 16).convert("trunc", _INT16)
    code.store(address, value.value, mask)
