"""Stores every case with the te_jax that is imported, as a new format's folder.

    ./bazelw run //tests/stored:make_fixtures -- "$PWD/tests/stored/format_2"

Never make a folder again: it stands for the files that users already have.
"""

import argparse
import functools
import json
import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp

from tests.stored.cases import CASES, SETTINGS, named_leaves


def save_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    # Orbax only looks for this file, in which it wrote the folder's absolute path.
    (path / "commit_success.txt").write_text("")


SAVE = {
    "orbax": save_orbax,
    "msgpack": lambda path, tree: path.write_bytes(flax.serialization.to_bytes(tree)),
    "pickle": lambda path, tree: path.write_bytes(pickle.dumps(tree)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="must not exist")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir()
    jax.config.update("jax_num_cpu_devices", 4)

    SAVE["pickle"](folder / "settings.pickle", SETTINGS)
    contents, expected = {}, {}
    for name, case in CASES.items():
        with case.devices():
            tree = case.make()
            for container in case.containers:
                SAVE[container](folder / f"{name}.{container}", tree)
            outputs = jax.jit(functools.partial(case.run, settings=SETTINGS))(tree)
            arrays = {"leaves": named_leaves(tree), "outputs": named_leaves(outputs)}
        dtypes = {path: leaf.dtype.name for path, leaf in arrays["leaves"].items()}
        contents[name] = {"containers": case.containers, "dtypes": dtypes}
        # NumPy's files have no bfloat16 or FP8, and float32 holds all of these values exactly.
        for part, leaves in arrays.items():
            expected |= {f"{name}/{part}/{p}": a.astype(np.float32) for p, a in leaves.items()}
    np.savez_compressed(folder / "expected.npz", **expected)
    (folder / "contents.json").write_text(json.dumps(contents, indent=1) + "\n")


if __name__ == "__main__":
    main()
