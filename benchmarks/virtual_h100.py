"""Compiles for H100s with XLA's real GPU compiler, on a machine that need not have one.

It needs JAX's CUDA plugin and nvcc's packages, which are //third_party/pypi:gpu_compiler.
"""

from typing import Any

from jax.experimental import topologies

from te_jax._src.core import native

_SPEC = """
gpu_device_info {
  threads_per_block_limit: 1024
  threads_per_warp: 32
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  core_count: 132
  fpus_per_core: 128
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  # Without these, XLA keeps custom calls, cuBLAS and conditionals out of CUDA graphs.
  kernel_mode_driver_version: "580.159.4"
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 12 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def devices(count: int) -> list[Any]:
    """`count` H100s in hosts of eight, which can be compiled for and cannot run."""
    topology = f"1x{count // 8}x8"
    description = topologies.get_topology_desc(
        platform="cuda", target_config=_SPEC, topology=topology
    )
    # Only now is there a CUDA plugin to register with.
    native.register("CUDA")
    return description.devices
