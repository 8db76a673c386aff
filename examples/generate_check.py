"""Checks the generate example against transformers, on the real model.

TRANSFORMERS_PYTHON names a Python that has torch and transformers.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from examples import checkpoint, generate

MAX_TOKENS = 64
MAX_RELATIVE_ERROR = 1e-3
MAX_MEMORY_GIB = 8


def run_transformers(python: str, folder: Path) -> dict[str, np.ndarray]:
    oracle = Path(__file__).with_name("generate_oracle.py")
    # That Python must find its own packages, not ours.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "answer.npz")
        command = [python, str(oracle), str(folder), generate.PROMPT, str(MAX_TOKENS), str(path)]
        subprocess.run(command, env=environment, check=True)
        return dict(np.load(path))


def main() -> None:
    python = os.environ.get("TRANSFORMERS_PYTHON")
    if not python:
        sys.exit("Set TRANSFORMERS_PYTHON to a Python that has torch and transformers")
    folder = checkpoint.download()
    tokenizer = checkpoint.load_tokenizer(folder)
    prompt = checkpoint.encode_chat(folder, tokenizer, generate.PROMPT)
    expected = run_transformers(python, folder)
    np.testing.assert_array_equal(prompt, expected["prompt"])
    with jax.default_matmul_precision("highest"):
        steps = list(
            generate.generate(checkpoint.load_model(folder, "float32"), prompt, MAX_TOKENS)
        )
    tokens = [step.token for step in steps]
    print(tokenizer.decode(tokens))
    np.testing.assert_array_equal(tokens, expected["tokens"])

    difference = np.stack([step.logits for step in steps]) - expected["logits"]
    error = np.max(np.linalg.norm(difference, axis=1) / np.linalg.norm(expected["logits"], axis=1))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{len(tokens)} equal tokens; worst logit error {error:.1e}; peak memory {memory:.1f} GiB"
    )
    assert error < MAX_RELATIVE_ERROR
    assert memory < MAX_MEMORY_GIB


if __name__ == "__main__":
    main()
