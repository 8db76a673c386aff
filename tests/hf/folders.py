"""Changed copies of the tiny checkpoints."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from te_jax.hf import load_moe

CHECKPOINTS = Path(__file__).parent / "checkpoints"
FAMILIES, QUANTIZED = CHECKPOINTS.with_name("families"), CHECKPOINTS.with_name("quantized")
REMOVED = object()


def copy(name, tmp_path, **changes):
    """A copy of a checkpoint, by its name or its path, with changes to its config.json."""
    source = CHECKPOINTS / name
    folder = shutil.copytree(source, tmp_path / source.name, copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not REMOVED}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def take_tensors(folder, name="model.safetensors"):
    with safe_open(folder / name, framework="numpy") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    (folder / name).unlink()
    return tensors


def shard(folder):
    """Puts layer 0 in one file, and layer 1 in two more."""
    tensors = take_tensors(folder)
    files = {
        name: f"part-{0 if '.layers.0.' in name else 1 + index % 2}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def assert_loads_as(source, name):
    config, params = load_moe(source, layer=1)
    expected_config, expected_params = load_moe(CHECKPOINTS / name, layer=1)
    assert config == expected_config
    jax.tree.map(np.testing.assert_array_equal, params, expected_params)
