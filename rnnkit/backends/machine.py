"""What the device that JAX will run on can do."""

import dataclasses
import functools
import importlib
import importlib.util
from typing import Any

import jax

_CUDA_PLUGINS = "jax_cuda13_plugin", "jax_cuda12_plugin"  # In JAX's own order of preference.


@dataclasses.dataclass(frozen=True)
class Machine:
    platform: str
    compute_capability: tuple[int, ...] | None = None
    cudnn_version: tuple[int, ...] | None = None
    """Of the library loaded now, which may be older or newer than the one that JAX was built against."""


def current() -> Machine:
    """The machine of JAX's default device."""
    chosen = jax.default_device.value
    return describe(chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0])


@functools.cache
def describe(device: Any) -> Machine:
    if "cuda" not in device.client.platform_version.lower():
        return Machine(device.platform)
    return Machine("cuda", tuple(map(int, device.compute_capability.split("."))), loaded_cudnn_version())


def loaded_cudnn_version() -> tuple[int, ...] | None:
    """`(major, minor, patch)`, or None if no cuDNN can be loaded."""
    plugin = next(filter(importlib.util.find_spec, _CUDA_PLUGINS), None)
    if plugin is None:
        return None
    try:
        number = importlib.import_module(f"{plugin}._versions").cudnn_get_version()
    except RuntimeError:
        return None
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)  # cuDNN 9 widened the minor field.
    return (major, *divmod(rest, 100))
