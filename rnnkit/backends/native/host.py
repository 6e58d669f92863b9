"""What this process needs before it can load the kernels."""

import functools
import pathlib
import platform
import re

import jax

_KNOWN_FFI = range(3, 7)  # The minor versions of 0 whose call frame `codegen.ffi` has been checked against.


class Unsupported(Exception):
    """The kernels cannot compute a cell. The message says why."""


@functools.cache
def ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def obstacle() -> str | None:
    """Why no kernel may be loaded here, or None."""
    if platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64"):
        return f"there are kernels only for x86-64 and aarch64, and this processor is {platform.machine()}"
    try:
        from rnnkit.backends.native.codegen import compiler

        version = ffi_version()
    except (ImportError, OSError) as error:
        return f"it needs llvmlite and jaxlib's FFI header: {error}"
    if version not in [(0, minor) for minor in _KNOWN_FFI]:
        found = ".".join(map(str, version))
        return f"jaxlib has version {found} of XLA's FFI, which this rnnkit does not know"
    if compiler.host().is_x86 and "+fma" not in compiler.host().features.split(","):
        return "this processor has no fused multiply-add"
    return None
