"""Each folder of te_jax/_src imports only those before it, and one file knows JAX's internals."""

import ast
import pathlib
import pickle

import pytest

import te_jax as te

SOURCE = pathlib.Path(te.__file__).parent / "_src"
ORDER = ["core", "permute", "formats", "gemm", "router", "experts", "ep", "layer"]
ORDER += ["explain", "serialization", "pickles", "cli"]
FILES = sorted(path for path in SOURCE.rglob("*.py") if path != SOURCE / "__init__.py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_folder_imports_only_those_before_it():
    assert len(FILES) > len(ORDER)
    for path in FILES:
        place = ORDER.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
        for name in imports(path):
            package, *rest = name.split(".")
            if package == "te_jax":
                # The public package imports everything but the command line.
                imported = ORDER.index(rest[1]) if rest[:1] == ["_src"] else ORDER.index("cli")
                assert imported <= place, f"{path} imports {name}"


def test_one_file_names_jaxs_private_modules():
    sources = SOURCE.parent.rglob("*.py")
    naming = [path.name for path in sources if " jax._src" in path.read_text().replace('"', " ")]
    assert naming == ["versions.py"]


@pytest.mark.parametrize("name", [name for name in te.__all__ if callable(getattr(te, name))])
def test_pickles_name_public_modules(name):
    data = pickle.dumps(getattr(te, name))
    assert b"_src" not in data and pickle.loads(data) is getattr(te, name)
