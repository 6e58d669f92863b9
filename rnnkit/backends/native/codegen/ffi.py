"""Reads XLA's call frame and calls its API. The offsets are those of `xla/ffi/api/c_api.h` in jaxlib."""

from rnnkit.backends.native import host
from rnnkit.backends.native.codegen.builder import BYTE, INT32, Code, Int, Integer, Variable

ARGUMENTS, RESULTS = 40, 80
"""Where the two lists of buffers start in an `XLA_FFI_CallFrame`."""

_EXTENSION, _API, _CONTEXT = 8, 16, 24
_ERROR_CREATE, _ERROR_DESTROY, _SCHEDULE, _NUM_THREADS = 0, 2, 11, 12  # Their places in `XLA_FFI_Api`.
_BOOLEAN, _FLOAT16, _BFLOAT16 = 1, 10, 16
_METADATA_EXTENSION, _RESOURCE_EXHAUSTED = 1, 8


def answers_query(code: Code, frame: Int) -> Int:
    """XLA calls a handler once to ask for its FFI version. Answers that, and tells whether it was asked."""
    extension, asked = code.word(frame + _EXTENSION), Variable(code, 0)
    with code.when(extension), code.when(code.word(extension + 8, INT32) == _METADATA_EXTENSION):
        metadata, (major, minor) = code.word(extension + 24), host.ffi_version()
        # The last two say that the handler has no traits and no state.
        for offset, value in (24, INT32(major)), (28, INT32(minor)), (32, INT32(0)), (40, 0):
            code.store(metadata + offset, value)
        asked.value = 1
    return asked.value


def count(code: Code, frame: Int, kind: int) -> Int:
    return code.word(frame + kind + 16)


def buffer(code: Code, frame: Int, kind: int, index: Integer) -> Int:
    """The address of an array's data."""
    return code.word(code.word(code.word(frame + kind + 32) + 8 * index) + 24)


def size(code: Code, frame: Int, index: Integer) -> Int:
    """The bytes of a result."""
    result = code.word(code.word(frame + RESULTS + 32) + 8 * index)
    dtype = code.word(result + 16, INT32)
    is_narrow = (dtype == _FLOAT16) | (dtype == _BFLOAT16)
    total = Variable(code, code.select(dtype == _BOOLEAN, 1, code.select(is_narrow, 2, 4)))
    with code.loop(0, code.word(result + 32)) as axis:
        total.value *= code.word(code.word(result + 40) + 8 * axis)
    return total.value


def pool_size(code: Code, frame: Int) -> Int:
    """The threads of XLA's pool, or 1 if it has none."""
    size = code.words([0])
    _succeeds(code, frame, _NUM_THREADS, size)
    return code.select(code.word(size) < 1, 1, code.word(size))


def schedule(code: Code, frame: Int, function: Int, argument: Int) -> Int:
    """Whether the pool has taken this call."""
    return _succeeds(code, frame, _SCHEDULE, function, argument)


def out_of_memory(code: Code, frame: Int) -> Int:
    """An error for the handler to return."""
    message = code.table(BYTE, bytearray(b"an rnnkit kernel is out of memory\0"))
    return _call(code, frame, _ERROR_CREATE, message, _RESOURCE_EXHAUSTED)


def _succeeds(code: Code, frame: Int, function: int, *fields: Integer) -> Int:
    with code.when(error := _call(code, frame, function, code.word(frame + _CONTEXT), *fields)):
        _call(code, frame, _ERROR_DESTROY, error)
    return error == 0


def _call(code: Code, frame: Int, function: int, *fields: Integer) -> Int:
    """Each function takes a struct that starts with its own size and a pointer to extensions."""
    address = code.word(code.word(frame + _API) + 48 + 8 * function)
    return code.call(address, code.words([16 + 8 * len(fields), 0, *fields]))
