"""What the wheel promises, checked on the one that Bazel built for this Python."""

import email
import re
import sys
import tomllib
import zipfile
from pathlib import Path

import jax
import pytest
from packaging.requirements import Requirement

from te_jax import _native

(WHEEL,) = Path("dist").iterdir()
VERSION = f"{sys.version_info.major}{sys.version_info.minor}"


@pytest.fixture(scope="module")
def files():
    with zipfile.ZipFile(WHEEL) as wheel:
        return {re.sub(r".*\.dist-info/", "", name): wheel.read(name) for name in wheel.namelist()}


def test_this_python_comes_with_its_own_jax():
    requirements = tomllib.loads(Path("third_party/requirements.toml").read_text())
    assert jax.__version__ == requirements["jax"][f"py{VERSION}"]


def test_name_and_size():
    assert WHEEL.name.endswith(f"-cp{VERSION}-cp{VERSION}-manylinux_2_28_x86_64.whl")
    assert WHEEL.stat().st_size <= 25 * 2**20


def test_holds_what_the_libraries_hold(files):
    sources = {str(path) for path in Path("te_jax").rglob("*") if path.is_file()}
    assert {"te_jax/_native.so", "te_jax/py.typed"} <= sources
    packed = {name for name in files if name.startswith("te_jax/")}
    assert packed == {name for name in sources if "__pycache__" not in name}


def test_dependencies_and_extras(files):
    metadata = email.message_from_bytes(files["METADATA"])
    needs = map(Requirement, metadata.get_all("Requires-Dist"))
    assert {need.name for need in needs if not need.marker} == {"absl-py", "jax", "jaxlib", "numpy"}
    assert set(metadata.get_all("Provides-Extra")) == {"cuda", "examples", "flax", "hf"}


def test_carries_the_licences_that_the_notice_names(files):
    named = set(re.findall(r"\w+\.txt", files["licenses/NOTICE"].decode()))
    if not _native.built_with_cuda:
        named -= {"cuda.txt", "cutlass.txt"}
    carried = email.message_from_bytes(files["METADATA"]).get_all("License-File")
    assert set(carried) == named | {"NOTICE"}
    assert all(files[f"licenses/{name}"] for name in carried)


def test_library_needs_only_an_old_glibc(files):
    library = files["te_jax/_native.so"]
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library))) <= 28
    assert not re.search(rb"lib(stdc\+\+|cudart|python)[\d.]*\.so", library)
