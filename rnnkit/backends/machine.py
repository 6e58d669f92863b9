"""What the device that JAX will run on can do."""

import dataclasses
import functools
import importlib
import importlib.util
import re
from typing import Any

import jax

_CUDA_PLUGINS = "jax_cuda13_plugin", "jax_cuda12_plugin"  # In JAX's own order of preference.


@dataclasses.dataclass(frozen=True)
class Machine:
    platform: str
    compute_capability: tuple[int, ...] | None = None
    """None on any device but an NVIDIA GPU, and empty if it could not be read."""
    cudnn_version: tuple[int, ...] | None = None
    """The version that is loaded, not the one that JAX was built against. None if it could not be read."""


def current() -> Machine:
    """The machine of JAX's default device."""
    chosen = jax.default_device.value
    return describe(chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0])


@functools.cache
def describe(device: Any) -> Machine:
    """Every path on a GPU needs this, so a fact that cannot be read is reported as unknown."""
    if "cuda" not in device.client.platform_version.lower():
        return Machine(device.platform)
    capability = re.findall(r"\d+", str(getattr(device, "compute_capability", "")))
    return Machine("cuda", tuple(map(int, capability)), _loaded_cudnn_version())


def _loaded_cudnn_version() -> tuple[int, ...] | None:
    try:
        plugin = next(filter(importlib.util.find_spec, _CUDA_PLUGINS))
        number = importlib.import_module(f"{plugin}._versions").cudnn_get_version()
        major, rest = divmod(number, 10000 if number >= 90000 else 1000)  # cuDNN 9 widened the minor field.
    except Exception:  # No cuDNN can be loaded, or the plugin has changed its private module.
        return None
    return (major, *divmod(rest, 100))
