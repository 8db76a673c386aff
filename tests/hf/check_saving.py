"""Checks that transformers loads what `save_moe` writes, and then computes what te_jax does.

It needs torch and transformers beside te_jax, so CI does not run it:

    tools/with_wheel pytest tests/hf/check_saving.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import te_jax as te
from te_jax.hf import load_moe, save_moe
from tests.hf import make_families

# As in make_families.py, "-fused" keeps transformers' own layout in the files.
NAMES = """
    cohere2_moe dbrx deepseek_v2 deepseek_v3 deepseek_v4 ernie4_5_moe glm4_moe gpt_oss granitemoe
    granitemoeshared hunyuan_v1_moe jamba minimax_m2 mixtral mixtral-fused nemotron_h olmoe
    qwen2_moe qwen3_moe qwen3_moe-fused qwen3_next
    """.split()  # noqa: SIM905


def random_model(name, folder):
    """Saves a whole tiny model in several shards, and gives it with its last MoE layer's path."""
    torch.manual_seed(0)
    model_type, _, variant = name.partition("-")
    defaults = transformers.AutoConfig.for_model(model_type)
    config = make_families.tiny_config(defaults, make_families.MODELS[model_type])
    model = make_families.model_class(model_type)._from_config(config)
    model.save_pretrained(folder, save_original_format=variant != "fused", max_shard_size="20KB")
    layers = [
        path
        for path, module in model.named_modules()
        if path[-1:].isdigit() and make_families.moe_modules(module)
    ]
    return model, layers[-1]


@pytest.mark.parametrize("separate_gate", [False, True], ids=["joined", "separate"])
@pytest.mark.parametrize("name", NAMES)
def test_transformers_runs_the_new_layer_and_keeps_the_rest(tmp_path, name, separate_gate):
    if separate_gate and name == "nemotron_h":
        pytest.skip("its experts have no gate")
    source, saved = tmp_path / "source", tmp_path / "saved"
    model, path = random_model(name, source)
    number, rng = int(path.rpartition(".")[2]), np.random.default_rng(0)
    config, old = load_moe(source, number, dtype=jnp.float32, separate_gate=separate_gate)
    new = jax.tree.map(lambda array: np.float32(rng.normal(0, 0.5, array.shape)), old)
    save_moe(saved, source, {number: new})

    loaded, problems = type(model).from_pretrained(
        saved, experts_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values())
    x = torch.randn(make_families.TOKENS, config.hidden_size)
    with torch.no_grad():
        y, _ = make_families.run(loaded.get_submodule(path), x)
    expected, _ = jax.jit(te.moe, static_argnums=2)(x.numpy(), new, config)
    np.testing.assert_allclose(y.reshape(x.shape), expected, atol=1e-5 * abs(expected).max())

    blocks = make_families.moe_modules(model.get_submodule(path))
    prefixes = tuple(f"{key}." for key, module in model.named_modules() if module in blocks)
    before = model.state_dict()
    for key, values in loaded.state_dict().items():
        assert torch.equal(values, before[key]) != key.startswith(prefixes), key
