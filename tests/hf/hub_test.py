"""load_moe on a repository, against a Hub on the loopback interface."""

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from te_jax.hf import load_moe
from tests.hf import mock_hub
from tests.hf.folders import CHECKPOINTS, assert_loads_as, copy, shard, take_tensors

pytestmark = pytest.mark.usefixtures("on_cpu")

MODEL = "some/model"
INDEX = "model.safetensors.index.json"
SHARDS = ["part-1.safetensors", "part-2.safetensors"]


@pytest.fixture
def hub(tmp_path):
    with mock_hub.serve(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def sharded(tmp_path):
    return shard(copy("qwen2", tmp_path))


def test_only_the_layers_shards_are_downloaded(hub, sharded):
    hub.push(sharded)
    assert_loads_as(MODEL, "qwen2")
    assert sorted(hub.downloads) == ["config.json", INDEX, *SHARDS]


@pytest.mark.parametrize("last_before_the_move", ["config.json", INDEX, *SHARDS])
def test_a_layer_comes_from_one_commit(hub, sharded, last_before_the_move):
    first = hub.push(sharded)
    for file in SHARDS:
        ones = {name: np.ones_like(value) for name, value in take_tensors(sharded, file).items()}
        save_file(ones, sharded / file)
    hub.after_download = lambda name: name == last_before_the_move and hub.push(sharded)
    assert_loads_as(MODEL, "qwen2")

    assert (load_moe(MODEL, layer=1)[1].experts.wi == 1).all()
    assert not (load_moe(MODEL, layer=1, revision=first)[1].experts.wi == 1).any()


@pytest.mark.parametrize("fault", ["offline", "drop", 503])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("fetch", [huggingface_hub.snapshot_download, lambda m: load_moe(m, 1)])
def test_the_cache_serves_without_the_hub(hub, sharded, monkeypatch, fetch, is_sharded, fault):
    hub.push(sharded if is_sharded else CHECKPOINTS / "qwen2")
    fetch(MODEL)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", fault == "offline")
    hub.faults["*"] = "drop" if fault == "offline" else fault
    assert_loads_as(MODEL, "qwen2")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (401, "401"),
        (403, "403"),
        (503, "503"),
        ("gated", "gated repo"),
        ("drop", "(?i:disconnected)"),
        ("cut", "closed connection|IncompleteRead"),
    ],
)
@pytest.mark.parametrize("file", ["config.json", "model.safetensors", INDEX, SHARDS[1]])
def test_a_failed_download_gives_its_cause(hub, sharded, file, fault, cause):
    hub.push(CHECKPOINTS / "qwen2" if file == "model.safetensors" else sharded)
    hub.faults[file] = fault
    message = rf"(?s)could not fetch {file} of {MODEL} from the Hugging Face Hub: .*({cause})"
    with pytest.raises(OSError, match=message) as error:
        load_moe(MODEL, layer=1)
    assert "Found no" not in str(error.value)


def test_what_the_hub_lacks_is_named(hub, sharded):
    for file, message in [
        (SHARDS[1], f"has no {SHARDS[1]}"),
        (INDEX, "no model.safetensors, and no shards"),
        ("config.json", "has no config.json"),
    ]:
        (sharded / file).unlink()
        hub.push(sharded)
        with pytest.raises(FileNotFoundError, match=message):
            load_moe(MODEL, layer=1)
    with pytest.raises(FileNotFoundError, match=r"not a folder, .* RevisionNotFound"):
        load_moe(MODEL, layer=1, revision="other")


def test_bad_arguments_and_formats_are_refused_before_any_weights_are_fetched(hub, tmp_path):
    hub.push(copy("qwen2", tmp_path, quantization_config={"quant_method": "awq"}))
    for arguments in {"layer": 1, "dtype": "float8_e4m3fn"}, {"layer": "1"}:
        with pytest.raises(TypeError):
            load_moe(MODEL, **arguments)
    assert hub.downloads == []
    with pytest.raises(NotImplementedError, match="awq"):
        load_moe(MODEL, layer=1)
    assert hub.downloads == ["config.json"]
