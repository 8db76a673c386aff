"""Each family against transformers' own block (see make_families.py), and back into its files."""

import functools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import te_jax as te
from te_jax.hf import _families, load_expert_ids, load_moe, save_moe
from tests.hf.folders import FAMILIES, copy, take_tensors
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

NAMES = sorted(path.name for path in FAMILIES.iterdir() if path.is_dir())
DEFAULTS = [json.loads(line) for line in (FAMILIES / "defaults.jsonl").read_text().splitlines()]


def expected_of(name):
    arrays = dict(np.load(FAMILIES / name / "expected.npz"))
    return int(arrays.pop("layer")), arrays


@functools.partial(jax.jit, static_argnums=0)
def output_and_gradient(config, params, x, **given):
    y, backward = jax.vjp(lambda x: te.moe(x, params, config, **given)[0], x)
    return y, backward(y)[0]


@pytest.mark.parametrize("name", NAMES)
def test_output_and_input_gradient_match_transformers(name):
    layer, arrays = expected_of(name)
    wanted = arrays.pop("y"), arrays.pop("dx")
    config, params = load_moe(FAMILIES / name, layer, dtype=jnp.float32)
    assert pickle.loads(pickle.dumps(config)) == config
    assert b"._" not in pickle.dumps(config)
    assert_close(output_and_gradient(config, params, **arrays), wanted)


@pytest.mark.parametrize("name", NAMES)
def test_saving_writes_each_value_where_it_came_from(tmp_path, name):
    layer, _ = expected_of(name)
    _, params = load_moe(FAMILIES / name, layer, separate_gate="nemo" not in name)
    save_moe(
        tmp_path / "negated",
        FAMILIES / name,
        {layer: jax.tree.map(np.negative, jax.device_get(params))},
    )
    before, after = (
        take_tensors(copy(FAMILIES / name, tmp_path)),
        take_tensors(tmp_path / "negated"),
    )
    assert before.keys() == after.keys()
    for key, values in before.items():
        is_kept = key.endswith(("tid2eid", "router.scale"))
        np.testing.assert_array_equal(after[key], values if is_kept else -values, key, strict=True)


def test_every_row_of_the_table_has_a_checkpoint():
    configs = (json.loads((FAMILIES / name / "config.json").read_text()) for name in NAMES)
    tested = {id(_families.find_family(config)) for config in configs}
    assert [name for name, row in _families._FAMILIES.items() if id(row) not in tested] == []


@pytest.mark.parametrize("defaults", DEFAULTS, ids=lambda config: config["model_type"])
def test_a_setting_that_is_left_out_has_transformers_default(defaults):
    def outcome(config_json):
        try:
            return _families.configure(_families.find_family(config_json), config_json, layer=3)
        except ValueError as error:  # Some have no default, and so must be given.
            return str(error).partition(" in config.json")[2]

    assert outcome({"model_type": defaults["model_type"]}) == outcome(defaults)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "phimoe"}, "phimoe: its router is sparsemixer"),
        ({"model_type": "longcat_flash"}, "longcat_flash: .* identity"),
        ({"text_config": {"model_type": "muse_spark_text"}}, "muse_spark_text: .* latent"),
        ({"moe_latent_size": 4}, "nemotron_h: .* latent projections"),
        (
            {"model_type": "laguna", "mlp_hidden_act": "silu", "moe_router_logit_softcapping": 5},
            "no such cap",
        ),
    ],
)
def test_what_the_layer_cannot_express_is_refused_from_the_config(tmp_path, changes, message):
    folder = copy(FAMILIES / "nemotron_h", tmp_path, **changes)
    take_tensors(folder)
    with pytest.raises(ValueError, match=message):
        load_moe(folder, 1)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    folder = copy(FAMILIES / "deepseek_v3", tmp_path, model_type="kimi_k2")
    assert load_moe(folder, 3)[0] == load_moe(FAMILIES / "deepseek_v3", 3)[0]


def test_qwen3_vl_as_released_has_its_inputs_first(tmp_path):
    folder = copy(FAMILIES / "qwen3_vl_moe", tmp_path)
    tensors = take_tensors(folder)
    assert (6, 8, 8) in [values.shape for values in tensors.values()]  # A square one
    turned = {key: np.ascontiguousarray(v.mT) for key, v in tensors.items() if v.ndim == 3}
    save_file(tensors | turned, folder / "model.safetensors")
    same = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(same, load_moe(folder, 3), load_moe(FAMILIES / "qwen3_vl_moe", 3))


def test_a_hash_layer_has_its_table_and_needs_it(tmp_path):
    layer, arrays = expected_of("deepseek_v4-hash")
    # The release counts its hash layers, where transformers lists each layer's type.
    folder = copy(FAMILIES / "deepseek_v4-hash", tmp_path, mlp_layer_types=None, num_hash_layers=1)
    np.testing.assert_array_equal(load_expert_ids(folder, layer), arrays["expert_ids"])
    config, params = load_moe(folder, layer)
    with pytest.raises(ValueError, match="pass expert_ids"):
        te.moe(arrays["x"], params, config)
    with pytest.raises(ValueError, match="does not route by hashing"):
        load_expert_ids(FAMILIES / "deepseek_v4", 3)


def test_gemma_needs_its_routers_input():
    layer, arrays = expected_of("gemma4")
    config, params = load_moe(FAMILIES / "gemma4", layer)
    with pytest.raises(ValueError, match="pass router_input"):
        te.moe(arrays["x"], params, config)
    with pytest.raises(ValueError, match=r"router_input must have x's shape \[16, 8\]"):
        te.moe(arrays["x"], params, config, router_input=arrays["x"][:4])
