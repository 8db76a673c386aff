"""MaxText's trainer, with stand-ins for what it demands of a GPU job, and skips off one.

With `--compile FILE` first, it compiles the step for eight virtual H100s and writes the HLO there.
"""

import functools
import pathlib
import sys
from unittest import mock

import jax
from absl import app
from maxtext.layers import moe
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import max_utils, maxtext_utils


def as_if_one_device(function):
    """Passes MaxText's demands for one device a process, which te_jax does not need."""

    @functools.wraps(function)
    def patched(*arguments, **keywords):
        with (
            mock.patch.object(jax, "local_device_count", lambda: 1),
            mock.patch.object(jax.sharding.Mesh, "local_devices", property(lambda _: [None])),
        ):
            return function(*arguments, **keywords)

    return patched


def write_hlo(path, argv):
    from benchmarks import timing, virtual_h100

    compile_step = train_compile.jit_and_compile
    flags = " ".join(f"--{name}={value}" for name, value in timing.CUBLAS_ONLY.items())

    def virtual_mesh(config):
        devices = maxtext_utils.create_device_mesh(config, virtual_h100.devices(8))
        mesh = jax.sharding.Mesh(devices, config.mesh_axes)
        # MaxText's own compiler leaves this out, though its trainer does it.
        max_utils.maybe_bootstrap_te_moe(config, mesh, maxtext_utils.get_shaped_batch(config))
        return mesh

    def compile_and_write(*arguments):
        compiled = compile_step(*arguments)
        pathlib.Path(path).write_text(compiled.as_text())
        return compiled

    train_compile.get_topology_mesh, train_compile.jit_and_compile = virtual_mesh, compile_and_write
    train_compile.main([*argv, f"compile_xla_flags={flags}"])


if __name__ == "__main__":
    max_utils.maybe_bootstrap_te_moe = as_if_one_device(max_utils.maybe_bootstrap_te_moe)
    moe.RoutedMoE.__init__ = as_if_one_device(moe.RoutedMoE.__init__)
    with max_utils.transformer_engine_context():  # MaxText enters this only on GPUs.
        if sys.argv[1] == "--compile":
            write_hlo(sys.argv[2], [sys.argv[0], *sys.argv[3:]])
        else:
            app.run(train.main)
