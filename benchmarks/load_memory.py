"""Measures how much each process's peak memory grows while `load_moe` reads layers onto a mesh.

Four CPU processes on loopback load three layers of Qwen3-30B's shape, which are 3.6 GB.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import te_jax as te
from te_jax.hf import load_moe
from tests.ep import launcher

PROCESSES, LAYERS, EXPERTS, HIDDEN, WIDTH = 4, 3, 128, 2048, 768


def write_checkpoint(folder: Path) -> None:
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", **sizes}))
    matrix = np.random.default_rng(0).standard_normal((WIDTH, HIDDEN)).astype(jnp.bfloat16)
    files = {}
    for layer in range(LAYERS):
        block = {"gate.weight": matrix[:EXPERTS]}
        for expert in range(EXPERTS):
            for name, values in (
                ("gate", matrix),
                ("up", matrix),
                ("down", matrix.reshape(-1, WIDTH)),
            ):
                block[f"experts.{expert}.{name}_proj.weight"] = values
        tensors = {f"model.layers.{layer}.mlp.{name}": values for name, values in block.items()}
        save_file(tensors, folder / f"{layer}.safetensors")
        files |= dict.fromkeys(tensors, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def measure(folder: str, rank: str, coordinator: str) -> None:
    launcher.die_with_launcher()
    launcher.join(int(rank), PROCESSES, coordinator)
    with jax.set_mesh(jax.make_mesh((2, 2), ("ep", "fsdp"))):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        before, start = pages * resource.getpagesize(), time.perf_counter()
        _, params = load_moe(folder, range(LAYERS), parallel=te.ExpertParallel(fsdp_axes=("fsdp",)))
    seconds = time.perf_counter() - start
    # Unlike getrusage's, this peak is not inherited from the parent.
    status = Path("/proc/self/status").read_text().splitlines()
    (peak,) = (line for line in status if line.startswith("VmHWM"))
    growth = 1024 * int(peak.split()[1]) - before
    share = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(params))
    print(f"share {share / 1e6:.0f} MB, growth {growth / share:.3f} times that, {seconds:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_checkpoint(Path(scratch))
            command = [sys.executable, sys.argv[0], scratch]
            launcher.launch(command, PROCESSES, environment=lambda _: {"JAX_PLATFORMS": "cpu"})
