"""load_moe, on tiny checkpoints that transformers saved and ran (see make_checkpoints.py)."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import te_jax as te
from te_jax.hf import load_moe

pytestmark = pytest.mark.usefixtures("on_cpu")

CHECKPOINTS = Path(__file__).parent / "checkpoints"
STORED_DTYPES = {
    "deepseek_v3": "bfloat16",
    "glm4": "bfloat16",
    "gpt_oss": "bfloat16",
    "gpt_oss_mxfp4": "bfloat16",
    "granite": "bfloat16",
    "granite_fused": "bfloat16",
    "llama4": "bfloat16",
    "mixtral": "bfloat16",
    "mixtral_fused": "float16",
    "olmoe": "bfloat16",
    "qwen2": "float16",
    "qwen3": "float32",
    "qwen3_fused": "bfloat16",
}
REMOVED = object()


def copy(name, tmp_path, **changes):
    """A copy of a checkpoint, with changes to its config.json."""
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name, copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not REMOVED}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def take_tensors(folder):
    with safe_open(folder / "model.safetensors", framework="numpy") as file:
        tensors = file.get_tensors()
    (folder / "model.safetensors").unlink()
    return tensors


def shard(folder):
    """Puts layer 0 in one file, and layer 1 in two more."""
    tensors = take_tensors(folder)
    files = {
        name: f"part-{0 if '.layers.0.' in name else 1 + index % 2}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def assert_loads_as(source, name):
    config, params = load_moe(source, layer=1)
    expected_config, expected_params = load_moe(CHECKPOINTS / name, layer=1)
    assert config == expected_config
    jax.tree.map(np.testing.assert_array_equal, params, expected_params)


@pytest.mark.parametrize("name", STORED_DTYPES)
def test_output_matches_transformers(name):
    config, params = load_moe(CHECKPOINTS / name, layer=1)
    assert params.experts.wi.dtype == params.experts.wo.dtype == STORED_DTYPES[name]
    expected = np.load(CHECKPOINTS / name / "expected.npz")
    y, _ = jax.jit(te.moe, static_argnums=2)(expected["x"], params, config)
    np.testing.assert_allclose(y, expected["y"], atol=2e-6 * np.abs(expected["y"]).max())


def test_dtype_converts_the_experts_but_not_the_router():
    _, stored = load_moe(CHECKPOINTS / "qwen3", layer=1)
    _, params = load_moe(CHECKPOINTS / "qwen3", layer=1, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(params.router, stored.router, strict=True)
    np.testing.assert_array_equal(
        params.experts.wi, stored.experts.wi.astype("bfloat16"), strict=True
    )
    with pytest.raises(TypeError, match="floating-point type, not int8"):
        load_moe(CHECKPOINTS / "qwen3", layer=1, dtype=jnp.int8)


def test_only_the_layers_shards_are_opened(tmp_path):
    folder = shard(copy("deepseek_v3", tmp_path))
    (folder / "part-0.safetensors").unlink()
    assert_loads_as(folder, "deepseek_v3")
    (folder / "part-2.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no part-2\.safetensors"):
        load_moe(folder, layer=1)


def test_only_the_layers_shards_are_downloaded(tmp_path, monkeypatch):
    folder = shard(copy("qwen2", tmp_path))
    fetched = set()

    def download(repo_id, name, revision):
        if (repo_id, revision) != ("some/model", None) or not (folder / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError("not there")
        fetched.add(name)
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_loads_as("some/model", "qwen2")
    assert {name for name in fetched if "part" in name} == {f"part-{i}.safetensors" for i in (1, 2)}
    with pytest.raises(FileNotFoundError, match=r"not a folder, .* no config\.json .* not there"):
        load_moe("some/model", layer=1, revision="other")


def test_a_language_model_beside_a_vision_model(tmp_path):
    folder = copy("llama4", tmp_path)
    text_config = json.loads((folder / "config.json").read_text())
    config = {"model_type": "llama4", "text_config": text_config}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"language_model.{name}": value for name, value in take_tensors(folder).items()}
    tensors["vision_model.model.layers.1.feed_forward.router.weight"] = np.zeros(1, np.float32)
    save_file(tensors, folder / "model.safetensors")
    assert_loads_as(folder, "llama4")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"num_local_experts": REMOVED, "num_experts": 4}),
        ("gpt_oss", {"num_experts_per_tok": REMOVED, "experts_per_token": 2}),
        ("gpt_oss", {"swiglu_alpha": REMOVED, "swiglu_limit": 7}),
        ("olmoe", {"norm_topk_prob": REMOVED, "hidden_act": REMOVED}),
        ("olmoe", {"norm_topk_prob": "False", "quantization_config": None}),
        ("glm4", {"n_group": None, "topk_group": None, "n_shared_experts": REMOVED}),
        ("deepseek_v3", {"routed_scaling_factor": "2.5", "n_group": 4.0, "norm_topk_prob": 1}),
        ("mixtral", {"model_type": "Mixtral", "hidden_act": " SiLU ", "hidden_size": "16"}),
    ],
)
def test_older_and_edited_configs_read_the_same(tmp_path, name, changes):
    assert_loads_as(copy(name, tmp_path, **changes), name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = copy("granite", tmp_path) / "config.json"
    path.write_text(path.read_text().replace(", ", ",\n"), encoding=encoding, newline="\r\n")
    assert_loads_as(path.parent, "granite")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("olmoe", {"model_type": "llama"}, r"model_type .* 'llama', .* one of: deepseek_v3, "),
        ("olmoe", {"model_type": REMOVED}, "has no model_type"),
        ("olmoe", {"hidden_act": "gelu"}, "hidden_act .* 'gelu'"),
        ("olmoe", {"num_experts_per_tok": 1.5}, "num_experts_per_tok .* a whole number"),
        ("olmoe", {"num_experts_per_tok": None}, "num_experts_per_tok .* a whole number"),
        ("olmoe", {"norm_topk_prob": "maybe"}, "norm_topk_prob .* true or false"),
        ("olmoe", {"num_experts": 2}, r"gate.weight .* shape \[4, 16\], .* implies \[2, 16\]"),
        ("glm4", {"routed_scaling_factor": float("nan")}, "routed_scaling_factor .* finite"),
        ("glm4", {"n_shared_experts": 0}, r"shared_experts.*config\.json"),
        ("gpt_oss", {"swiglu_limit": 10}, "swiglu_limit .* 10.0, .* 7.0"),
        ("llama4", {"text_config": "yes"}, "text_config .* an object"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=message):
        load_moe(copy(name, tmp_path, **changes), layer=1)


@pytest.mark.parametrize("name", ["deepseek_v3", "llama4", "qwen3"])
def test_a_dense_or_absent_layer_is_an_error(name):
    with pytest.raises(ValueError, match=r"Layer 0 .* is dense; its MoE layers are \[1\]"):
        load_moe(CHECKPOINTS / name, layer=0)
    with pytest.raises(ValueError, match=r"Layer 2 .* does not exist"):
        load_moe(CHECKPOINTS / name, layer=2)


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss_mxfp4", "granite", "mixtral", "qwen2"])
def test_every_missing_tensor_is_named(tmp_path, name):
    folder = copy(name, tmp_path)
    tensors = take_tensors(folder)
    for missing in (name for name in tensors if ".layers.1." in name):
        save_file({k: v for k, v in tensors.items() if k != missing}, folder / "model.safetensors")
        with pytest.raises(ValueError, match="lacks the tensor") as error:
            load_moe(folder, layer=1)
        assert missing.split(".", 4)[-1] in str(error.value)


@pytest.mark.parametrize("kept", [0, 100, -1])
@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_cut_off_file_is_named(tmp_path, file, kept):
    path = copy("mixtral", tmp_path) / file
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{file} is (cut off|not valid JSON)"):
        load_moe(path.parent, layer=1)


def test_missing_files_are_named(tmp_path):
    folder = copy("mixtral", tmp_path)
    take_tensors(folder)
    for source, message in [
        (folder, "no model.safetensors, and no shards"),
        (tmp_path, "has no config.json"),
        (tmp_path / "nowhere", "nowhere is not a folder"),
        (str(tmp_path / "nowhere"), "nowhere is not a folder"),
        (str(folder / "config.json"), "config.json is not a folder"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            load_moe(source, layer=1)


def fp8_checkpoint(tmp_path, width, scale_dtype, fused=False):
    """Two experts and a shared one, with H = 136, and their tensors by short name."""
    sizes = {"hidden_size": 136, "moe_intermediate_size": width, "n_routed_experts": 2}
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    folder = copy("glm4", tmp_path, **sizes, quantization_config=quantization)
    rng = np.random.default_rng(0)
    tensors = {
        "gate.weight": rng.normal(0, 0.1, (2, 136)).astype(jnp.bfloat16),
        "gate.e_score_correction_bias": np.zeros(2, np.float32),
    }
    shapes = {"gate_proj": (width, 136), "up_proj": (width, 136), "down_proj": (136, width)}
    modules = ["shared_experts"] + ([] if fused else ["experts.0", "experts.1"])
    weights = {f"{module}.{n}.weight": shape for module in modules for n, shape in shapes.items()}
    if fused:
        weights["experts.gate_up_proj"] = (2, 2 * width, 136)
        weights["experts.down_proj"] = (2, 136, width)
    for name, shape in weights.items():
        blocks = (*shape[:-2], *(-(-size // 128) for size in shape[-2:]))
        tensors[name] = rng.normal(0, 50, shape).astype(jnp.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = rng.uniform(5e-4, 4e-3, blocks).astype(scale_dtype)
    save_layer(folder, tensors)
    return folder, tensors


def save_layer(folder, tensors):
    named = {f"model.layers.1.mlp.{name}": value for name, value in tensors.items()}
    save_file(named, folder / "model.safetensors")


def dequantized(tensors, name):
    """The weights [...,in,out] that an FP8 tensor stands for."""
    values = tensors[name].astype(np.float32)
    scales = tensors[f"{name}_scale_inv"].astype(np.float32).repeat(128, -1).repeat(128, -2)
    return (values * scales[..., : values.shape[-2], : values.shape[-1]]).mT


@pytest.mark.parametrize("scale_dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e8m0fnu])
def test_fp8_loads_bit_for_bit(tmp_path, scale_dtype):
    folder, tensors = fp8_checkpoint(tmp_path, 144, scale_dtype)
    config, params = load_moe(folder, layer=1)
    assert config.quantization == "fp8"
    for weights, names in (params.experts.wi, ["gate", "up"]), (params.experts.wo, ["down"]):
        for expert, (values, scales) in enumerate(
            zip(*jax.device_get(weights.to_blocks()), strict=True)
        ):
            keys = [f"experts.{expert}.{name}_proj.weight" for name in names]
            assert values.tobytes() == b"".join(tensors[key].tobytes() for key in keys)
            stored = np.concatenate([tensors[f"{key}_scale_inv"] for key in keys])
            np.testing.assert_array_equal(scales, stored.astype(np.float32))
    shared = dequantized(tensors, "shared_experts.up_proj.weight")
    np.testing.assert_array_equal(params.shared.wi.dequantize()[:, 144:], shared)


@pytest.mark.parametrize(("width", "fused"), [(144, False), (128, True), (144, True)])
def test_fp8_runs_as_its_dequantized_weights_do(tmp_path, width, fused):
    folder, tensors = fp8_checkpoint(tmp_path, width, jnp.float32, fused)
    plain_config, plain = load_moe(folder, layer=1, dtype=jnp.float32)
    assert plain_config.quantization is None
    if fused:
        up = dequantized(tensors, "experts.gate_up_proj")[1, :, width:]
    else:
        up = dequantized(tensors, "experts.1.up_proj.weight")
    np.testing.assert_array_equal(plain.experts.wi[1, :, width:], up)

    config, params = load_moe(folder, layer=1)
    x = np.random.default_rng(1).normal(size=(16, 136)).astype(np.float32)
    y, expected = jax.jit(lambda a, b: (te.moe(x, a, config)[0], te.moe(x, b, plain_config)[0]))(
        params, plain
    )
    # What is left is the rounding of the activations to FP8.
    assert np.linalg.norm(y - expected) < 0.05 * np.linalg.norm(expected)


def test_damaged_fp8_scales_are_named(tmp_path):
    folder, tensors = fp8_checkpoint(tmp_path, 144, jnp.float32)
    name = "experts.1.up_proj.weight_scale_inv"
    save_layer(folder, tensors | {name: np.ones((1, 1), np.float32)})
    with pytest.raises(ValueError, match=rf"{name} .* shape \[1, 1\], .* \[2, 2\]"):
        load_moe(folder, layer=1)
    del tensors[name]
    save_layer(folder, tensors)
    with pytest.raises(ValueError, match=f"lacks the tensor .*{name}"):
        load_moe(folder, layer=1)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq"}, "quantized with gptq"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size None"),
    ],
)
def test_other_quantization_is_refused(tmp_path, quantization, message):
    with pytest.raises(NotImplementedError, match=message):
        load_moe(copy("qwen3", tmp_path, quantization_config=quantization), layer=1)


def test_integer_weights_are_refused(tmp_path):
    folder = copy("granite", tmp_path)
    integers = {name: value.astype(np.int8) for name, value in take_tensors(folder).items()}
    save_file(integers, folder / "model.safetensors")
    with pytest.raises(NotImplementedError, match="is stored as I8"):
        load_moe(folder, layer=1)
