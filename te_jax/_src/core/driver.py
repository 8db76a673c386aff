"""What the NVIDIA driver on this machine says of itself and of its GPUs."""

import ctypes
import functools
import itertools


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _ask(function: str, *arguments: int) -> int:
    """The integer that a function writes through its first argument: 0 if it fails."""
    answer = ctypes.c_int(0)
    if library := _library():
        getattr(library, function)(ctypes.byref(answer), *arguments)
    return answer.value


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None with no driver. It does not initialise CUDA."""
    version = _ask("cuDriverGetVersion")
    return (version // 1000, version % 1000 // 10) if version else None


def all_gpus_are_peers() -> bool:
    """Whether each GPU that JAX has initialised can address the memory of every other."""
    gpus = [_ask("cuDeviceGet", ordinal) for ordinal in range(_ask("cuDeviceGetCount"))]
    return all(_ask("cuDeviceCanAccessPeer", *pair) for pair in itertools.permutations(gpus, 2))
