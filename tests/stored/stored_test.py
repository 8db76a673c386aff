"""What every release stored still opens, with the same values, and gives the same outputs."""

import json
import pickle
import shutil
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.stored.cases import CASES, SETTINGS, named_leaves
from tests.support import assert_close

# Orbax uses names that the newest JAX deprecates, some of them as it is imported.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax.*")

HERE = Path(__file__).parent
FORMATS = sorted({"format_1", *(path.name for path in HERE.glob("format_*"))})
CONTENTS = {name: json.loads((HERE / name / "contents.json").read_text()) for name in FORMATS}


def unpickle(path):
    return pickle.loads(path.read_bytes())


def restore(path, case, scratch):
    if path.suffix == ".pickle":
        return unpickle(path)
    target = jax.tree.map(jnp.zeros_like, case.make())
    if path.suffix == ".msgpack":
        return flax.serialization.from_bytes(target, path.read_bytes())
    import orbax.checkpoint as ocp

    # The copy has plain files where Bazel gives links.
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(shutil.copytree(path, scratch / path.name), target)


def expected_arrays(folder, prefix):
    with np.load(HERE / folder / "expected.npz") as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


@pytest.mark.parametrize("folder", FORMATS)
def test_every_file_is_opened(folder):
    cases = CONTENTS[folder].items()
    trees = {f"{name}.{container}" for name, case in cases for container in case["containers"]}
    others = {"contents.json", "expected.npz", "settings.pickle"}
    assert {path.name for path in (HERE / folder).iterdir()} == trees | others


@pytest.mark.parametrize("folder", FORMATS)
def test_settings_equal_todays(folder):
    settings = unpickle(HERE / folder / "settings.pickle")
    assert settings
    for name, stored in settings.items():
        assert stored == SETTINGS[name], name
        # Linen prints None for a field that is newer than the pickle, though it has its default.
        shown = stored.clone() if hasattr(stored, "clone") else stored
        # Enumerations equal their integers, which this tells apart.
        assert repr(shown) == repr(SETTINGS[name])


@pytest.mark.parametrize(
    ("folder", "name"), [(folder, name) for folder in FORMATS for name in CONTENTS[folder]]
)
def test_trees_keep_their_leaves_and_outputs(folder, name, tmp_path):
    case, contents = CASES[name], CONTENTS[folder][name]
    settings = unpickle(HERE / folder / "settings.pickle")
    run = jax.jit(lambda tree: case.run(tree, settings))
    for container in contents["containers"]:
        with case.devices():
            tree = restore(HERE / folder / f"{name}.{container}", case, tmp_path)
            leaves, outputs = named_leaves(tree), named_leaves(run(tree))
        assert {path: leaf.dtype.name for path, leaf in leaves.items()} == contents["dtypes"]
        for path, expected in expected_arrays(folder, f"{name}/leaves/").items():
            np.testing.assert_array_equal(leaves[path].astype(np.float32), expected, strict=True)
        assert_close(outputs, expected_arrays(folder, f"{name}/outputs/"), "float32")
