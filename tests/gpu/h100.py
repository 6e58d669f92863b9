"""Compiles programs for an H100 on a machine with no GPU. It needs the `cross-compile` extra."""

import functools

import jax
from jax.experimental import topologies

# The figures of an H100 SXM, in the text form of XLA's GpuTargetConfigProto.
DESCRIPTION = """
device_description_str: "NVIDIA H100 80GB HBM3"
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.19.0"
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3350000000000
}
"""
RESERVE_SIZE = 77776
"""The size that the tests give cuDNN's reserve space. No other array has it."""


@functools.cache
def sharding():
    topology = topologies.get_topology_desc(platform="cuda", target_config=DESCRIPTION, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(topology.devices, ("device",)), jax.P())


def compile_for_h100(function, *args, options=None):
    """The optimized HLO, as text. Only the shapes and types of `args` matter."""
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding()), args)
    return jax.jit(function).lower(*args).compile(options).as_text()
