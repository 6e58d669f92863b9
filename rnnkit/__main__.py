"""`python -m rnnkit` prints versions, devices and usable paths, for bug reports."""

import importlib.metadata
import os
import platform
import re

import jax
import numpy as np

import rnnkit
from rnnkit.backends import BACKENDS, Recurrence, dispatch, machine
from rnnkit.core.precision import Matmul, accumulation_dtype


def main() -> None:
    print(f"rnnkit {rnnkit.__version__}, Python {platform.python_version()}, {platform.platform()}")
    installed = {f"{package.name} {package.version}" for package in importlib.metadata.distributions()}
    print(
        ", ".join(
            sorted(line for line in installed if re.match(r"jax|flax |llvmlite |numpy |nvidia.cudnn", line))
        )
    )
    print(f"XLA_FLAGS: {os.environ.get('XLA_FLAGS', 'not set')}")
    for device in jax.local_devices():
        print(f"{device}: {device.device_kind}, {machine.describe(device)}")
    for cell in (rnnkit.LSTMCell(256), rnnkit.GRUCell(256)):
        for dtype in map(np.dtype, ("float32", "bfloat16", "float16")):
            call = Recurrence(cell, Matmul(dtype, accumulation_dtype(dtype)), time_axis=1), (32, 128, 256)
            reasons = {name: dispatch.obstacle(name, *call) for name in BACKENDS}
            usable = ", ".join(name for name, reason in reasons.items() if not reason)
            print(f"{type(cell).__name__}, {dtype}: default {dispatch.choose(None, *call)}; usable {usable}")
            for name, reason in reasons.items():
                if reason:
                    print(f"  not {name}: {reason}")


if __name__ == "__main__":
    main()
