"""compat's names and signatures, against TransformerEngine 2.21's, and `install`."""

import functools
import importlib
import inspect
import json
import pathlib
import sys
import types

import jax
import jax.numpy as jnp
import pytest

from te_jax import compat
from te_jax.compat import _install

SIGNATURES = json.loads(pathlib.Path(__file__).with_name("signatures.json").read_text())
# What the stored defaults refer to.
SCOPE = {
    "jax": jax,
    "jnp": jnp,
    "tex": compat.cpp_extensions,
    "noop_quantizer_set": compat.quantize.noop_quantizer_set,
    "RoutingMapFormat": compat.router.RoutingMapFormat,
    "ScoreFunction": compat.router.ScoreFunction,
    "TEDType": types.SimpleNamespace(kInt32=2),
}


def without_types(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def find(entry):
    module, name = entry.split(":")
    return functools.reduce(
        getattr, name.split("."), importlib.import_module(f"te_jax.compat.{module}")
    )


@pytest.mark.parametrize("entry", SIGNATURES)
def test_a_signature_is_transformer_engines(entry):
    ours = without_types(find(entry))
    if entry.endswith(":EpConfig"):  # It is only ever read, and ours says one thing more.
        assert ours.pop()[0] == "drop_on_overflow"
    assert ours == without_types(eval(f"lambda {SIGNATURES[entry]}: None", SCOPE))


def test_every_function_has_a_stored_signature():
    stored = set(map(find, SIGNATURES))
    for name in filter(None, _install.MODULES.values()):
        module = importlib.import_module(name)
        for value in (getattr(module, name) for name in module.__all__):
            is_ours = inspect.isfunction(value) and value.__module__.startswith("te_jax")
            assert not is_ours or value in stored or value is compat.install, value


@pytest.fixture
def uninstalled(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in _install.MODULES:
        sys.modules.pop(name, None)


def test_install_gives_our_own_modules(uninstalled):
    compat.install()
    compat.install()
    import transformer_engine.jax.cpp_extensions as tex
    import transformer_engine.jax.flax.module
    from transformer_engine.common import recipe
    from transformer_engine.jax.moe import moe

    assert (transformer_engine.jax, tex, recipe) == (compat, compat.cpp_extensions, compat.recipe)
    assert moe is compat.moe.moe
    assert transformer_engine.jax.flax.module.__name__ == "te_jax.compat.flax.module"
    assert compat.moe.__spec__.name == "te_jax.compat.moe"
    compat.install()  # Our own modules do not count as the real library.


def test_install_refuses_once_the_real_library_is_imported(uninstalled):
    sys.modules["transformer_engine"] = real = types.ModuleType("transformer_engine")
    with pytest.raises(RuntimeError, match=r"already imported.*install\(\) first"):
        compat.install()
    assert importlib.import_module("transformer_engine") is real


@pytest.mark.parametrize(
    ("statement", "kind", "advice"),
    [
        ("import transformer_engine.pytorch", ModuleNotFoundError, "JAX alone"),
        ("from transformer_engine import pytorch", ImportError, "JAX alone"),
        ("from transformer_engine.jax.attention import fused_attn", ImportError, "cudnn_flash_jax"),
        ("from transformer_engine.jax import attention", ImportError, "cudnn_flash_jax"),
        ("from transformer_engine.jax.flax import DenseGeneral", ImportError, "Flax's own"),
        ("from transformer_engine.jax.flax.moe import Block", ImportError, "te_jax.linen.MoE"),
        ("import transformer_engine as te; te.jax.autocast", AttributeError, "'fp8'"),
        ("from transformer_engine.common.recipe import Format", ImportError, "'fp8'"),
        ("from transformer_engine.jax.moe import RoutingMapInfo", ImportError, "te_jax.experts"),
        ("from te_jax.compat.quantize import fp8_autocast", ImportError, "'fp8'"),
    ],
)
def test_a_missing_name_says_what_to_use(uninstalled, statement, kind, advice):
    compat.install()
    with pytest.raises(kind, match=f"does not provide .*{advice}"):
        exec(statement, {})


@pytest.mark.parametrize("name", [*filter(None, _install.MODULES.values())])
def test_every_module_explains_a_missing_name_and_can_be_probed(name):
    module = importlib.import_module(name)
    assert not hasattr(module, "absent")
    with pytest.raises(AttributeError, match=f"does not provide {name}.absent"):
        module.absent  # noqa: B018


def test_only_the_quantizers_that_do_nothing_can_be_made():
    factory, modes = compat.quantize.QuantizerFactory, compat.quantize.ScalingMode
    noop = compat.quantize.noop_quantizer_set
    assert factory.create_set(scaling_mode=modes.NO_SCALING, is_2x2x=False) == noop
    assert factory.create_set(2) == (noop, noop)
    for make in (
        lambda: factory.create_set(scaling_mode=modes.MXFP8_1D_SCALING),
        lambda: compat.flax.module.TransformerEngineBase().generate_quantizer_set(fp8_recipe="x"),
        compat.recipe.DelayedScaling,
    ):
        with pytest.raises(NotImplementedError, match="quantization='fp8'"):
            make()
