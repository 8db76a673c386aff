"""What `save_moe` copies, refuses and leaves behind. families_test.py has each family's layout."""

import dataclasses
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_jax.hf import _formats, load_moe, save_moe
from tests.hf import mock_hub
from tests.hf.folders import CHECKPOINTS, copy, shard, take_tensors

pytestmark = pytest.mark.usefixtures("on_cpu")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def source(tmp_path):
    return shard(copy("granite_whole", tmp_path))


@pytest.fixture
def params(source):
    return jax.tree.map(lambda leaf: leaf + 1, jax.device_get(load_moe(source, 1)[1]))


def test_only_the_layers_bytes_change(tmp_path, source, params):
    (source / "templates").mkdir()
    stale = ["pytorch_model.bin", "consolidated.safetensors", ".gitattributes"]
    for name in "tokenizer.json", "templates/chat.jinja", *stale:
        (source / name).write_text(name)
    for path in source.glob("part-*"):
        path.chmod(0o444)
    before = contents(source)
    save_moe(new := tmp_path / "out/new", source, {np.int64(1): params})

    after = contents(new)
    assert contents(source) == before
    assert sorted(before.keys() - after.keys()) == sorted(stale)
    changed = [name for name in sorted(after) if after[name] != before[name]]
    assert changed == ["part-1.safetensors", "part-2.safetensors"]
    assert os.listdir(new.parent) == ["new"]
    assert new.stat().st_mode == new.parent.stat().st_mode
    jax.tree.map(np.testing.assert_array_equal, load_moe(new, 1)[1], params)
    for name in changed:
        old = take_tensors(source, name)
        for key, values in take_tensors(new, name).items():
            assert (values.tobytes() != old[key].tobytes()) == ("1.block_sparse_moe" in key)


def test_values_are_rounded_to_the_sources_dtype_but_never_to_infinity(tmp_path):
    source = CHECKPOINTS / "qwen2"
    _, params = load_moe(source, 1, dtype=jnp.float32, separate_gate=True)
    params = jax.tree.map(lambda leaf: leaf / 3, jax.device_get(params))
    as_list = dataclasses.replace(params.experts, wi=list(params.experts.wi))
    save_moe(tmp_path / "new", source, {1: dataclasses.replace(params, experts=as_list)})
    saved = load_moe(tmp_path / "new", 1, separate_gate=True)[1]
    jax.tree.map(np.testing.assert_array_equal, saved, jax.tree.map(np.float16, params))
    with pytest.raises(ValueError, match=r"gate.weight is stored as float16, which it overflows"):
        save_moe(
            tmp_path / "big", source, {1: dataclasses.replace(params, router=params.router * 1e9)}
        )


def test_nothing_is_overwritten(tmp_path, source, params):
    (link := tmp_path / "link").symlink_to(source)
    before = contents(source)
    for destination in source, link, source / "config.json", tmp_path:
        with pytest.raises(FileExistsError, match="overwrites nothing"):
            save_moe(destination, source, {1: params})
    assert contents(source) == before


def test_parameters_that_do_not_fit_are_refused_before_anything_is_copied(
    tmp_path, source, params, monkeypatch
):
    monkeypatch.delattr(shutil, "copyfile")
    for layers, kind, message in [
        ({1: dataclasses.replace(params, router=params.router.T)}, ValueError, "layer 1 .*router"),
        ({1: dataclasses.replace(params, router_bias=np.ones(4))}, ValueError, "router_bias"),
        ({0: load_moe(source, [0, 1])[1]}, ValueError, "layer 0 .* must have shape"),
        ({2: params}, ValueError, "Layer 2 .* does not exist"),
        ({1: params.experts}, TypeError, "must be a MoEParams"),
        ([params], TypeError, "must map"),
    ]:
        with pytest.raises(kind, match=message):
            save_moe(tmp_path / "new", source, layers)
    assert os.listdir(tmp_path) == [source.name]


def test_an_interrupted_save_leaves_nothing_that_looks_whole(tmp_path, source, params, monkeypatch):
    def interrupt(*_):
        # This is what a killed process would leave.
        assert not (tmp_path / "new").exists()
        assert list(tmp_path.glob(".new.*.partial/*/part-1.safetensors"))
        assert list(tmp_path.rglob("config.json")) == [source / "config.json"]
        raise KeyboardInterrupt

    monkeypatch.setattr(_formats.Weights, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_moe(tmp_path / "new", source, {1: params})
    assert os.listdir(tmp_path) == [source.name]


def test_a_source_on_the_hub_with_a_token(tmp_path, source, params):
    for name in "tokenizer.json", "pytorch_model.bin":
        (source / name).write_text(name)
    with mock_hub.serve(tmp_path / "cache") as hub:
        hub.push(source)
        load_moe("some/model", 1, token="secret")
        save_moe(tmp_path / "new", "some/model", {1: params}, token="secret")
        assert "pytorch_model.bin" not in hub.downloads
        assert "Bearer secret" in hub.tokens
        cached = load_moe("some/model", 1)[1]
    jax.tree.map(np.testing.assert_array_equal, cached, load_moe(source, 1)[1])
    assert contents(tmp_path / "new").keys() == contents(source).keys() - {"pytorch_model.bin"}
    assert not any(path.is_symlink() for path in (tmp_path / "new").iterdir())
