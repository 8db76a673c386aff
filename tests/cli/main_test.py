"""`python -m te_jax`."""

import re

from tests.support import run_python

MAIN = "import runpy; runpy.run_module('te_jax', run_name='__main__')"
CPU = {"JAX_PLATFORMS": "cpu"}


def test_it_describes_the_installation_and_checks_a_step():
    result = run_python(MAIN, "--te_jax_sm_margin=3", env=CPU)
    assert result.returncode == 0, result.stderr
    for line in [
        r"jax +0\.\d+",
        r"driver +(none|for CUDA|the NVIDIA driver is too old)",
        r"sm_margin +3",
        r"v2 +no: V2 is not available: the platform is cpu",
        r"cpu +yes",
        r"One MoE step on cpu, against the reference: OK",
    ]:
        assert re.search(line, result.stdout), result.stdout


def test_a_library_that_fails_to_load_is_a_message():
    result = run_python(f"import sys; sys.modules['te_jax._native'] = None; {MAIN}", env=CPU)
    assert result.returncode == 1
    assert re.search(r"cpu +no: te_jax's native library failed to load", result.stdout)
    assert "Reinstall te_jax" in result.stderr
    assert "Traceback" not in result.stderr


def test_an_old_jax_is_a_message():
    pretend = "import jax; jax.__version__, jax.__version_info__ = '0.9.0', (0, 9, 0)"
    result = run_python(f"{pretend}; {MAIN}", env=CPU)
    assert result.returncode == 1
    assert "te_jax needs jax 0.10.2 or later, but jax 0.9.0 is installed" in result.stderr
