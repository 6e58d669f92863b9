"""Data parallelism: every device has all the parameters, and its share of each batch's rows.

One jitted program sees the whole batch, so a row's dropout masks are the same on any number of devices.
"""

import argparse
import hashlib
from typing import Any

import inputs
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes", "Start each with all three options.").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens for the others")
    add("--processes", type=inputs.count, metavar="N", help="how many there are")
    add("--process-id", type=int, metavar="I", help="which one this is, from 0")


def join_processes(options: argparse.Namespace, run: dict[str, Any]) -> None:
    """Waits for the other processes, if there are any, and checks that all were given the same `run`."""
    given = (options.coordinator, options.processes, options.process_id)
    if given == (None, None, None):
        return
    if None in given:
        inputs.fail("--coordinator, --processes and --process-id must be given together")
    host, _, port = options.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        inputs.fail(f"--coordinator must be HOST:PORT, such as 127.0.0.1:5000, got {options.coordinator}")
    if not 0 <= options.process_id < options.processes:
        inputs.fail(f"--process-id must be from 0 to {options.processes - 1}, got {options.process_id}")
    if options.batch_size % options.processes:
        inputs.fail(f"--batch-size {options.batch_size} is not a multiple of --processes {options.processes}")
    # By default JAX would listen on every interface, and look for a cluster's own settings.
    jax.distributed.initialize(
        *given, coordinator_bind_address=options.coordinator, cluster_detection_method="deactivate"
    )
    digests = {
        name: np.frombuffer(hashlib.sha256(repr(value).encode()).digest(), np.uint8)
        for name, value in run.items()
    }
    gathered = multihost_utils.process_allgather(digests)
    if names := [name for name in run if (gathered[name] != digests[name]).any()]:
        inputs.fail(f"the processes differ in {', '.join(names)}")


def make_shardings(batch_size: int) -> tuple[NamedSharding, NamedSharding]:
    """One that copies an array to each device, and one that splits its rows among them.

    They use as many of each process's devices as can share its rows equally.
    """
    groups = [jax.local_devices(process) for process in range(jax.process_count())]
    rows = batch_size // len(groups)
    count = max(count for count in range(1, min(map(len, groups)) + 1) if rows % count == 0)
    mesh = Mesh(np.array([device for group in groups for device in group[:count]]), ("rows",))
    return NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("rows"))


def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Each process has the whole array, and takes its own devices' parts, so nothing is sent."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
