"""Stands for however a monorepo gets its C++ libraries: here, folders that variables name."""

_FOLDERS = {
    "cublas": "CUBLAS_INCLUDE",
    "cuda": "CUDA_HOME",
    "cutlass": "CUTLASS_INCLUDE",
    "eigen": "EIGEN_INCLUDE",
    "pybind11": "PYBIND11_INCLUDE",
    "xla_ffi": "XLA_FFI_INCLUDE",
}

def _local_libraries_impl(ctx):
    for name, variable in _FOLDERS.items():
        folder = ctx.getenv(variable)
        if not folder:
            fail("Set %s: see local_libraries.BUILD for what its folder must hold." % variable)
        ctx.symlink(folder, name)
    ctx.symlink(Label("//:local_libraries.BUILD"), "BUILD.bazel")

local_libraries = repository_rule(_local_libraries_impl)
