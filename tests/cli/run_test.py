"""`python -m te_jax run`."""

import os
import re
import subprocess
import sys

import pytest

PROGRAM = """\
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import beside
{first_import}
import jax, jax.numpy as jnp
from transformer_engine.jax.dense import grouped_dense

x, w, sizes = jnp.ones((4, 8)), jnp.ones((2, 8, 8)), jnp.array([1, 3])
y = jax.lax.ragged_dot(x, w, sizes)
z = grouped_dense(x, w, sizes)
jax.lax.ragged_dot(x.astype(int), w.astype(int), sizes)
print(__name__, sys.argv[1:], y.dtype, y.sum(), z.sum())
sys.exit(7)
"""


def run(folder, *arguments, python=("-m",)):
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    env = {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
    env.pop("PYTHONSAFEPATH", None)
    command = [sys.executable, *python, "te_jax", "run", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("program", "first_import"),
    [
        (["app/train.py"], ""),
        (["app/train.py"], "import transformer_engine.jax"),
        (["-m", "train"], "import te_jax"),
    ],
)
def test_a_program_runs_as_under_python_and_its_calls_are_listed(tmp_path, program, first_import):
    (folder := tmp_path / "app").mkdir()
    (folder / "beside.py").touch()
    (folder / "train.py").write_text(PROGRAM.format(first_import=first_import))
    result = run(folder if "-m" in program else tmp_path, *program, "--help", "a b", "-m")
    assert result.returncode == 7, result.stderr
    assert result.stdout == "__main__ ['--help', 'a b', '-m'] float64 256.0 256.0\n"
    report = result.stderr.partition("te_jax served these calls:")[2]
    assert re.search(r"ragged_dot +app/train.py:9 +cpu", report), result.stderr
    assert re.search(r"grouped_gemm +app/train.py:10 +cpu", report)
    assert re.search(r"Not served: ragged_dot at app/train.py:11: JAX's own lowering", report)


def test_a_program_that_fails_and_used_nothing_says_both(tmp_path):
    (tmp_path / "fail.py").write_text("import jax\nraise KeyError('its own')")
    result = run(tmp_path, "fail.py")
    assert result.returncode == 1
    assert re.search("KeyError: 'its own'\nte_jax served no call", result.stderr)


def test_pythons_own_options_reach_the_program(tmp_path):
    (tmp_path / "flags.py").write_text("import sys\nprint(sys._xoptions, sys.flags.bytes_warning)")
    result = run(tmp_path, "flags.py", python=("-X", "mine", "-bm"))
    assert (result.returncode, result.stdout) == (0, "{'mine': True} 1\n")
    assert "did not import JAX" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [(["-m"], "usage:"), (["absent.py"], "no script 'absent.py'")]
)
def test_a_bad_command_line(tmp_path, arguments, message):
    result = run(tmp_path, *arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
