"""load_moe, on tiny checkpoints that transformers saved and ran (see make_checkpoints.py)."""

import dataclasses
import json
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import te_jax as te
from te_jax.hf import load_moe
from tests.hf.folders import CHECKPOINTS, REMOVED, assert_loads_as, copy, shard, take_tensors

pytestmark = pytest.mark.usefixtures("on_cpu")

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


@pytest.mark.parametrize("name", STORED_DTYPES)
def test_output_matches_transformers(name):
    config, params = load_moe(CHECKPOINTS / name, layer=1)
    assert params.experts.wi.dtype == params.experts.wo.dtype == STORED_DTYPES[name]
    expected = np.load(CHECKPOINTS / name / "expected.npz")
    y, _ = jax.jit(te.moe, static_argnums=2)(expected["x"], params, config)
    np.testing.assert_allclose(y, expected["y"], atol=2e-6 * np.abs(expected["y"]).max())


@pytest.mark.parametrize("name", STORED_DTYPES)
def test_a_separate_gate_is_the_joined_ones_halves(name):
    def parted(experts):
        wi, bi = jax.tree.map(
            lambda whole: tuple(np.split(np.asarray(whole), 2, axis=-1)), (experts.wi, experts.bi)
        )
        return dataclasses.replace(experts, wi=wi, bi=bi)

    joined_config, joined = load_moe(CHECKPOINTS / name, layer=1)
    config, params = load_moe(CHECKPOINTS / name, layer=1, separate_gate=True)
    assert config == dataclasses.replace(joined_config, separate_gate=True)
    halves = dataclasses.replace(
        joined, experts=parted(joined.experts), shared=joined.shared and parted(joined.shared)
    )
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), params, halves)
    if name in ("gpt_oss_mxfp4", "qwen2"):
        expected = np.load(CHECKPOINTS / name / "expected.npz")
        y, _ = jax.jit(te.moe, static_argnums=2)(expected["x"], params, config)
        np.testing.assert_allclose(y, expected["y"], atol=2e-6 * np.abs(expected["y"]).max())


def test_gpt_oss_may_have_its_own_swiglu(tmp_path):
    assert load_moe(CHECKPOINTS / "gpt_oss", layer=1)[0].activation == "clamped_swiglu"
    config, _ = load_moe(copy("gpt_oss", tmp_path, swiglu_limit=10, swiglu_alpha=1.5), layer=1)
    assert config.activation == te.SwiGLU(alpha=1.5, limit=10.0, up_bias=1.0)


def test_dtype_converts_the_experts_but_not_the_router():
    _, stored = load_moe(CHECKPOINTS / "qwen3", layer=1)
    _, params = load_moe(CHECKPOINTS / "qwen3", layer=1, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(params.router, stored.router, strict=True)
    np.testing.assert_array_equal(
        params.experts.wi, stored.experts.wi.astype("bfloat16"), strict=True
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "gpt_oss_mxfp4", "qwen2"])
def test_a_wider_dtype_reaches_every_parameter(name, dtype):
    _, stored = load_moe(CHECKPOINTS / name, layer=1)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        _, params = load_moe(CHECKPOINTS / name, layer=1, dtype=dtype)
        for leaf, expected in zip(jax.tree.leaves(params), jax.tree.leaves(stored), strict=True):
            np.testing.assert_array_equal(leaf, np.asarray(expected, dtype), strict=True)


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_the_routers_parameters_are_never_rounded(name):
    _, stored = load_moe(CHECKPOINTS / name, layer=1)
    _, params = load_moe(CHECKPOINTS / name, layer=1, dtype=jnp.float16)
    assert params.experts.wi.dtype == jnp.float16
    for field in "router", "router_bias", "selection_bias":
        np.testing.assert_array_equal(getattr(params, field), getattr(stored, field), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_a_dtype_that_the_layer_cannot_run_is_refused_first(tmp_path, dtype):
    with pytest.raises(TypeError, match=f"dtype must be .*; got {dtype}"):
        load_moe(tmp_path, layer=1, dtype=dtype)


def test_only_the_layers_shards_are_opened(tmp_path):
    folder = shard(copy("deepseek_v3", tmp_path))
    (folder / "part-0.safetensors").unlink()
    assert_loads_as(folder, "deepseek_v3")
    (folder / "part-2.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no part-2\.safetensors"):
        load_moe(folder, layer=1)


@pytest.mark.parametrize(
    "file",
    ["../other/part-1.safetensors", "a/../../b", "..\\b", "ABSOLUTE", "", "a\0", None, 1, []],
)
def test_an_index_cannot_lead_out_of_the_checkpoint(tmp_path, file):
    folder = shard(copy("mixtral", tmp_path))
    other = shutil.copytree(folder, tmp_path / "other")
    file = str(other / "part-1.safetensors") if file == "ABSOLUTE" else file
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"part-1.safetensors"', json.dumps(file)))
    with pytest.raises(ValueError, match=r"puts model\.layers\..* not the name of a file") as error:
        load_moe(folder, layer=1)
    assert json.dumps(file) in str(error.value)


def test_shards_may_be_links_in_a_subfolder(tmp_path):
    folder = shard(copy("mixtral", tmp_path))
    (folder / "parts").mkdir()
    for path in list(folder.glob("part-*")):
        (folder / "parts" / path.name).symlink_to(path.rename(tmp_path / path.name))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"part-', '"parts/part-'))
    assert_loads_as(folder, "mixtral")


def test_a_folder_has_no_revision():
    with pytest.raises(ValueError, match=r"revision='v2' is for a repository .* is a folder"):
        load_moe(CHECKPOINTS / "mixtral", layer=1, revision="v2")


def renamed(name, tmp_path, old, new):
    folder = copy(name, tmp_path)
    tensors = {key.replace(old, new, 1): value for key, value in take_tensors(folder).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "_orig_mod."),
        ("", "module."),
        ("", "module._orig_mod.module."),
        ("model.", "model._orig_mod."),
        ("layers.1.", "layers.1._checkpoint_wrapped_module._orig_mod."),
        ("experts.2.", "experts.2._fsdp_wrapped_module."),
    ],
)
def test_wrappers_in_names_are_passed_over(tmp_path, old, new):
    assert_loads_as(renamed("qwen2", tmp_path, old, new), "qwen2")


def test_names_of_another_kind_are_shown(tmp_path):
    with pytest.raises(ValueError, match=r"name like model\.layers\.1.*'decoder\.layers\.1\."):
        load_moe(renamed("mixtral", tmp_path, "model.", "decoder."), layer=1)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.gate.e_score_correction_bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.e_score_correction_bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w1.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.gate_up_proj"),
        ("mixtral", "model.layers.1.mlp.up_proj.weight"),
        ("mixtral", "model.layers.1.mlp.gate.weight"),
        ("mixtral", "module.model.layers.1.block_sparse_moe.gate.weight"),
        ("olmoe", "model.layers.1.mlp.gate.bias"),
        ("olmoe", "model.layers.1.mlp.experts.0.up_proj.bias"),
        ("olmoe", "model.layers.1.mlp.experts.0.up_proj.lora_A.weight"),
        ("olmoe", "model.layers.1.mlp.experts.0.up_proj.weight_scale_inv"),
        ("glm4", "model.layers.1.mlp.shared_expert_gate.weight"),
        ("gpt_oss_mxfp4", "model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_a_tensor_that_would_be_ignored_is_named(tmp_path, name, extra):
    folder = copy(name, tmp_path)
    save_file(take_tensors(folder) | {extra: np.ones(4, np.float32)}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"has no use|one tensor twice") as error:
        load_moe(folder, layer=1)
    assert extra in str(error.value)


def test_a_tensor_that_the_index_leaves_out_is_named(tmp_path):
    folder = shard(copy("olmoe", tmp_path))
    extra = {"model.layers.1.mlp.gate.bias": np.ones(4, np.float32)}
    save_file(take_tensors(folder, "part-1.safetensors") | extra, folder / "part-1.safetensors")
    with pytest.raises(ValueError, match=r"has model\.layers\.1\.mlp\.gate\.bias, .* no use"):
        load_moe(folder, layer=1)


def test_one_expert_for_each_token_keeps_the_checkpoints_normalisation(tmp_path):
    for name, normalize in ("mixtral", True), ("olmoe", False), ("llama4", False):
        config, _ = load_moe(copy(name, tmp_path, num_experts_per_tok=1), layer=1)
        assert config.router == te.RouterConfig(
            top_k=1, normalize=normalize, score=config.router.score
        )


def test_work_grows_linearly_with_the_experts(tmp_path):
    def calls_to_load(experts):
        folder = copy("olmoe", tmp_path / str(experts), num_experts=experts)
        tensors = {"layers.1.mlp.gate.weight": np.zeros((experts, 16), np.float32)}
        for name, shape in ("gate", (8, 16)), ("up", (8, 16)), ("down", (16, 8)):
            for i in range(experts):
                tensors[f"layers.1.mlp.experts.{i}.{name}_proj.weight"] = np.zeros(shape, "float32")
        save_file(tensors, folder / "model.safetensors")
        load_moe(folder, layer=1)  # Compiles.
        calls = []  # They are steadier than seconds.
        sys.setprofile(lambda *_: calls.append(None))
        try:
            load_moe(folder, layer=1)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_to_load(320) < 11 * calls_to_load(32)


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
        ("olmoe", {"model_type": "llama"}, r"model_type .* 'llama', .* one of: .* deepseek_v3, "),
        ("olmoe", {"model_type": REMOVED}, "has no model_type"),
        ("olmoe", {"hidden_act": "gelu"}, "hidden_act .* 'gelu'"),
        ("olmoe", {"num_experts_per_tok": 1.5}, "num_experts_per_tok .* a whole number"),
        ("olmoe", {"num_experts_per_tok": None}, "num_experts_per_tok .* a whole number"),
        ("olmoe", {"norm_topk_prob": "maybe"}, "norm_topk_prob .* true or false"),
        ("olmoe", {"num_experts": 2}, r"gate.weight .* shape \[4, 16\], .* implies \[2, 16\]"),
        ("glm4", {"routed_scaling_factor": float("nan")}, "routed_scaling_factor .* finite"),
        ("glm4", {"n_shared_experts": 0}, r"shared_experts.*config\.json"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit .* 0, .* a positive number"),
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
