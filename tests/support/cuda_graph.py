"""Watches, through the profiler, which kernels a GPU launches from a CUDA graph."""

import pathlib
import tempfile
import warnings
from typing import NamedTuple

import jax


class Launch(NamedTuple):
    kernel: str
    in_graph: bool
    stream: str


def compile_for_graphs(fn, *args):
    """Compiles `fn` so that XLA captures whatever it can, however short, even while profiled."""
    options = {
        "xla_gpu_graph_min_graph_size": 1,
        "xla_enable_command_buffers_during_profiling": True,
    }
    return jax.jit(fn).lower(*args).compile(compiler_options=options)


def launches(compiled, *args):
    """Returns `compiled(*args)` and the kernels that this one call launched."""
    args = jax.block_until_ready(jax.device_put(args))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            result = jax.block_until_ready(compiled(*args))
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    # jaxlib warns as it makes its iterator types, and aborts if the warning is an error.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        events = [
            (event.name, line.name, dict(event.stats))
            for plane in profile.planes
            if plane.name.startswith("/device:GPU")
            for line in plane.lines
            for event in line.events
        ]
    kernels = [
        Launch(name, bool(stats.get("cuda_graph_id")), stream)
        for name, stream, stats in events
        if "kernel_details" in stats
    ]
    assert kernels, f"The profiler saw no kernel among {events}"
    return result, kernels
