"""Loading several layers at once, and onto a mesh, and saving from one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from safetensors.numpy import save_file

import te_jax as te
from te_jax.hf import _formats, _load, load_moe, save_moe
from tests.hf.folders import CHECKPOINTS, FAMILIES, QUANTIZED, copy, take_tensors

pytestmark = pytest.mark.usefixtures("on_cpu")

GRANITE = CHECKPOINTS / "granite_whole"
EVERY_AXIS = te.ExpertParallel(data_axes=("fsdp",), fsdp_axes=("fsdp",), tensor_axes=("tp",))
assert_same = functools.partial(
    jax.tree.map, functools.partial(np.testing.assert_array_equal, strict=True)
)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2, 2), ("ep", "fsdp", "tp"), (kind,) * 3, devices=jax.devices("cpu"))


@pytest.mark.parametrize(
    ("source", "layer", "kind"),
    [
        (CHECKPOINTS / "deepseek_v3", 1, AxisType.Explicit),
        (CHECKPOINTS / "gpt_oss_mxfp4", 1, AxisType.Auto),
        (CHECKPOINTS / "llama4", 1, AxisType.Auto),
        (FAMILIES / "gemma4", 3, AxisType.Explicit),
        (QUANTIZED / "int4", 1, AxisType.Explicit),
        (GRANITE, [1, 0], AxisType.Explicit),
    ],
)
def test_parameters_arrive_split_and_are_saved_from_there(tmp_path, source, layer, kind):
    expected_config, expected = load_moe(source, layer, separate_gate=True)
    with jax.set_mesh(mesh_of(kind)):
        config, params = load_moe(source, layer, separate_gate=True, parallel=EVERY_AXIS)
        if isinstance(layer, int):
            save_moe(tmp_path, source, {layer: params})
            saved, stored = (folder / "model.safetensors" for folder in (tmp_path, source))
            assert saved.read_bytes() == stored.read_bytes()
    assert config == expected_config
    assert jax.tree.map(lambda a: a.sharding.spec, params) == te.param_specs(params, EVERY_AXIS)
    assert_same(params, expected)


def test_fp8_arrives_split_and_runs():
    source, parallel = QUANTIZED / "fp8_block", te.ExpertParallel(data_axes=("fsdp", "tp"))
    x = np.random.default_rng(0).standard_normal((8, 136), np.float32)
    config, expected = load_moe(source, 1)
    with jax.set_mesh(mesh_of()):
        _, params = load_moe(source, 1, parallel=parallel)
        y = te.moe(x, params, config, parallel=parallel)[0]
    assert_same(params, expected)
    np.testing.assert_allclose(y, te.moe(x, expected, config)[0], rtol=1e-4, atol=1e-4)


def test_4_bit_weights_arrive_split_and_stacked(tmp_path):
    parallel, options = (
        te.ExpertParallel(tensor_axes="tp"),
        {"dtype": "stored", "separate_gate": True},
    )
    with jax.set_mesh(mesh_of()), pytest.raises(ValueError, match="multiple of 64; got 32"):
        load_moe(QUANTIZED / "mxfp4", 1, parallel=parallel, **options)
    source = copy(QUANTIZED / "mxfp4", tmp_path, moe_intermediate_size=64)
    tensors = take_tensors(source)
    for key in [key for key in tensors if "_proj" in key]:
        halves = tensors[key], tensors[key][::-1]
        tensors[key] = np.concatenate(halves, axis=int("down_proj" in key))
    save_file(tensors, source / "model.safetensors")
    expected = jax.tree.map(lambda a: np.stack([a, a]), load_moe(source, 1, **options)[1])
    with jax.set_mesh(mesh_of()):
        _, params = load_moe(source, [1, 1], parallel=parallel, **options)
    assert jax.tree.map(lambda a: a.sharding.spec, params) == te.param_specs(params, parallel)
    assert_same(params, expected)


def test_each_slice_is_read_once_however_many_devices_hold_it(monkeypatch):
    read, sizes = _formats.Weights.read, []

    def counting(*arguments):
        sizes.append((values := read(*arguments)).size)
        return values

    monkeypatch.setattr(_formats.Weights, "read", counting)
    with jax.set_mesh(mesh_of()):
        _, params = load_moe(GRANITE, 1, parallel=te.ExpertParallel(fsdp_axes=("fsdp",)))
    assert sum(sizes) == sum(leaf.size for leaf in jax.tree.leaves(params))


def test_a_mesh_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match="parallel needs a mesh"):
        load_moe(GRANITE, 1, parallel=EVERY_AXIS)
    with jax.set_mesh(mesh_of()):
        with pytest.raises(ValueError, match="separate_gate=True"):
            load_moe(GRANITE, 1, parallel=EVERY_AXIS)
        with pytest.raises(ValueError, match="multiple of the 8 ranks"):
            load_moe(GRANITE, 1, parallel=te.ExpertParallel(axis=("ep", "fsdp", "tp")))


@pytest.mark.parametrize("layers", [range(2), (1,), np.array([1, 0, 1])], ids=str)
def test_a_sequence_of_layers_is_stacked(layers):
    config, stacked = load_moe(GRANITE, layers)
    configs, each = zip(*(load_moe(GRANITE, layer) for layer in layers), strict=True)
    assert set(configs) == {config}
    assert_same(stacked, jax.tree.map(lambda *leaves: np.stack(leaves), *each))


def test_layers_that_differ_are_not_stacked(tmp_path):
    folder = copy(GRANITE, tmp_path)
    tensors = take_tensors(folder)
    narrow = {key: v.astype(jnp.bfloat16) for key, v in tensors.items() if ".layers.0." in key}
    save_file(tensors | narrow, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"Layers 0 and 1 cannot be stacked.*dtype="):
        load_moe(folder, [0, 1])
    assert load_moe(folder, [0, 1], dtype=jnp.float32)[1].router.shape == (2, 16, 4)
    with pytest.raises(ValueError, match="differ in router"):
        load_moe(copy(GRANITE, tmp_path / "other", num_experts_per_tok=[2, 3]), [0, 1])
    with pytest.raises(ValueError, match="at least one layer"):
        load_moe(folder, [])


def test_only_a_long_load_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(_load, "QUIET_SECONDS", 600)
    load_moe(GRANITE, 1)
    assert not capsys.readouterr().err
    monkeypatch.setattr(_load, "QUIET_SECONDS", 0)
    load_moe(GRANITE, 1)
    assert "100%" in capsys.readouterr().err
