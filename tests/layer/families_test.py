"""`moe` against transformers' own blocks, whose results make_expected.py stores."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import te_jax as te
from tests.layer.cases import PLAIN, backend_fixture, random_params
from tests.support import assert_close

backend = backend_fixture("cpu", "v1")

Config = functools.partial(dataclasses.replace, PLAIN)
Router = functools.partial(te.RouterConfig, top_k=2)
DeepSeek = functools.partial(Config, use_selection_bias=True, shared_expert_size=8)
FAMILIES = {
    "mixtral": Config(),
    "granitemoe": Config(),
    "qwen2_moe": Config(
        router=Router(normalize=False), shared_expert_size=12, use_shared_gate=True
    ),
    "qwen3_moe": Config(),
    "olmoe": Config(router=Router(normalize=False)),
    "deepseek_v3": DeepSeek(
        num_experts=12, router=Router(score="sigmoid", scale=2.5, num_groups=4, top_groups=2)
    ),
    "glm4_moe": DeepSeek(router=Router(score="sigmoid", scale=2.5)),
    "gpt_oss": Config(activation="clamped_swiglu", use_expert_bias=True, use_router_bias=True),
    "llama4_text": Config(
        router=Router(score="sigmoid", normalize=False), weight_input=True, shared_expert_size=8
    ),
}


def stored(family):
    with np.load(Path(__file__).parent / "expected.npz") as arrays:
        names = [name for name in arrays if name.startswith(f"{family}/")]
        return {name.split("/")[1]: arrays[name] for name in names}


def params_of(config, arrays, prefix=""):
    arrays = {"d.selection_bias": np.zeros(config.num_experts), **arrays}
    return jax.tree.map_with_path(
        lambda path, _: arrays[prefix + jax.tree_util.keystr(path)[1:]], random_params(config)
    )


@functools.partial(jax.jit, static_argnums=0)
def value_and_grads(config, x, params, dy):
    with jax.default_matmul_precision("highest"):
        y, pull_back = jax.vjp(lambda x, params: te.moe(x, params, config)[0], x, params)
        return y, *pull_back(dy)


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family, backend):
    config, arrays = FAMILIES[family], stored(family)
    actual = value_and_grads(config, arrays["x"], params_of(config, arrays), arrays["d.y"])
    assert_close(actual, (arrays["y"], arrays["d.x"], params_of(config, arrays, "d.")))


def test_the_balance_loss_of_padded_sequences():
    arrays = stored("mixtral")
    moe = jax.jit(te.moe, static_argnums=2)
    _, stats = moe(arrays["x"], params_of(PLAIN, arrays), PLAIN, mask=arrays["mask"])
    assert_close(stats.balance_loss, arrays["balance_loss"])
