"""The training example, run as a user runs it."""

import dataclasses
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest

from examples import train_moe

STEPS = "--steps=25"


def run(folder, *flags):
    """Runs on the CPU as `bazel run` does: elsewhere, with the user's folder in a variable."""
    environment = os.environ | {"BUILD_WORKING_DIRECTORY": str(folder), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, train_moe.__file__, *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def losses(done):
    [line] = re.findall(r"^Loss .*", done.stdout, re.MULTILINE)
    return np.array(re.findall(r"\d+\.\d+", line), float)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("user")


@pytest.fixture(scope="module")
def plain(folder):
    return run(folder, STEPS)


def test_reports_a_falling_loss_and_saves_a_picture(plain, folder):
    curve = losses(plain)
    assert curve[0] == pytest.approx(np.log(256), abs=1e-3)
    assert (np.diff(curve) < 0).all()
    assert re.search(r"^Backend .*\bcpu\b", plain.stdout, re.MULTILINE)
    assert re.search(r"[\d,]+ tokens a second", plain.stdout)
    assert "25/25" in plain.stderr
    assert (folder / "train_moe.png").read_bytes().startswith(b"\x89PNG")


def test_expert_parallelism_gives_the_same_curve(plain, folder):
    parallel = run(folder, STEPS, "--expert-parallel=4", "--picture=parallel.png")
    assert "4 x cpu" in parallel.stdout
    np.testing.assert_allclose(losses(parallel), losses(plain), atol=2e-3)


@pytest.mark.usefixtures("on_cpu")
def test_frozen_experts_alone_have_no_gradient():
    recipe = dataclasses.replace(train_moe.CPU_RECIPE, freeze_experts=True)
    shapes = jax.eval_shape(train_moe.init_model, jax.random.key(0), recipe)
    rng = np.random.default_rng(0)
    model = jax.tree.map(lambda leaf: rng.normal(0, 0.1, leaf.shape).astype(leaf.dtype), shapes)
    gradient = jax.jit(jax.grad(train_moe.loss_fn, has_aux=True), static_argnums=2)
    grads, _ = gradient(model, rng.integers(256, size=(2, 9)), recipe)

    leaves = jax.tree.leaves_with_path(grads)
    still = [path[-1].name for path, grad in leaves if not np.any(grad)]
    assert still == ["wi", "wo"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.txt", "cannot read .*missing.txt: No such file"),
        (".", "cannot read .*: Is a directory"),
        ("short.txt", "short.txt is too short: 64 bytes, and 65 are needed"),
    ],
)
def test_a_bad_text_is_a_one_line_error(tmp_path, name, message):
    (tmp_path / "short.txt").write_bytes(b"x" * 64)
    with pytest.raises(SystemExit, match=message) as stop:
        train_moe.read_text(tmp_path / name, context=64)
    assert "\n" not in stop.value.code


def test_any_bytes_are_text(tmp_path):
    (tmp_path / "any").write_bytes(bytes(range(256)))
    assert train_moe.read_text(tmp_path / "any", context=255).tolist() == list(range(256))


def test_a_text_is_not_held_in_memory(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.seek(2**28)
        file.write(b"end")
    tracemalloc.start()
    text = train_moe.read_text(tmp_path / "large", context=64)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20
    assert (len(text), bytes(text[-3:])) == (2**28 + 3, b"end")


def test_a_text_may_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"piped")
    os.close(writer)
    assert bytes(train_moe.read_text(Path(f"/dev/fd/{reader}"), context=4)) == b"piped"
    os.close(reader)


@pytest.mark.parametrize("start", [b"Text", b"\x89PNG\r\n\x1a\n"])
@pytest.mark.parametrize("picture", ["c.txt", "symbolic.png", "hard.png"])
def test_the_picture_never_replaces_the_text(tmp_path, monkeypatch, capsys, picture, start):
    text = tmp_path / "c.txt"
    text.write_bytes(start * 100)
    (tmp_path / "symbolic.png").symlink_to(text)
    (tmp_path / "hard.png").hardlink_to(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BUILD_WORKING_DIRECTORY", raising=False)
    monkeypatch.setattr(
        sys, "argv", ["train_moe", "--steps=1", "--text=c.txt", "--picture", picture]
    )
    with pytest.raises(SystemExit, match=f"will not replace {picture}"):
        train_moe.main()
    assert text.read_bytes() == start * 100
    assert capsys.readouterr().out == ""
