"""The model benchmark: its peers compute the same model, and its table survives a failed row."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import gemm_peers, model_mixtures, model_rows, model_step
from examples import granite

pytestmark = pytest.mark.usefixtures("on_cpu")

SHAPE = "2,2,16,8,4,2,32"
CONFIG = model_step.parse_arguments(["--shape", SHAPE]).shape


@pytest.fixture(scope="module")
def layer():
    return granite.random_layer(jax.random.key(0), CONFIG, jnp.float32)


def assert_same_output_and_gradients(mixture, expected_mixture, layer):
    x, dy = jax.random.normal(jax.random.key(1), (2, 3, 5, CONFIG.moe.hidden_size))

    @functools.partial(jax.jit, static_argnums=0)
    def run(mixture):
        y, pull_back = jax.vjp(lambda *inputs: mixture(*inputs, CONFIG.moe)[0], x, layer)
        return y, pull_back(dy)

    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, run(mixture), run(expected_mixture))


def test_the_sorted_mixture_equals_ours_on_a_peers_three_products(layer):
    dot = model_mixtures.differentiable(gemm_peers.PEERS["ragged_dot"].product)
    mixture = functools.partial(model_mixtures.sorted_by_expert, dot)
    assert_same_output_and_gradients(mixture, granite.te_mixture, layer)


def test_the_control_equals_ours_with_a_router_that_ties(layer):
    def tied(x, layer, config):
        moe = dataclasses.replace(layer.moe, router=jnp.zeros_like(layer.moe.router))
        return granite.te_mixture(x, layer._replace(moe=moe), config)

    assert_same_output_and_gradients(model_mixtures.unrouted, tied, layer)


def test_flops_are_six_for_each_weight_that_a_token_meets_plus_attention():
    config = granite.SHAPES["3b"]
    model = jax.eval_shape(
        lambda: granite.random_model(jax.random.key(0), config, jnp.bfloat16, stacked=True)
    )
    layers = model.layers
    experts = (layers.moe.experts.wi.size + layers.moe.experts.wo.size) * 8 // 40
    dense = model.embedding, layers.qkv, layers.attention_out, layers.moe.router
    attention = 32 * 2 * (4096 // 2) * 1536  # Two products with half of the sequence.
    expected = 6 * 8192 * (experts + sum(array.size for array in dense) + attention)
    assert model_rows.Workload(config, batch=2, length=4096).flops == expected


def run(capsys, *flags):
    """The table's cells by their row's title."""
    model_step.main(["--shape", SHAPE, "--steps=2", *flags])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[1:]}


def test_a_row_trains_and_another_says_why_it_cannot(capsys, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    table = run(capsys, "--length=16", "--rows", "te_jax", "pallas")

    ours = table["te_jax"]
    milliseconds = np.median([float(run) for run in ours["ms a step, by run"].split(",")])
    rate = float(ours["Tokens/s"].replace(",", ""))
    assert 2 * 16 * 1000 / rate == pytest.approx(milliseconds, rel=0.01, abs=0.06)
    first, last = map(float, ours["Loss"].split(" to "))
    assert last < first == pytest.approx(np.log(32), abs=0.05)
    assert table["JAX's Pallas kernels"]["Tokens/s"] == "not run: it needs a Hopper GPU"


def test_running_out_of_memory_is_a_result_and_another_error_a_failure(capsys, monkeypatch):
    def measure(name, *_):
        if name == "te_jax":
            jnp.ones(2**50).block_until_ready()  # More than a process can address.
        raise ValueError("a broken row")

    monkeypatch.setattr(model_step, "_process", lambda *_, **__: ThreadPoolExecutor(1))
    monkeypatch.setattr(model_step, "_compile", lambda *_: None)
    monkeypatch.setattr(model_step, "_measure", measure)
    assert run(capsys, "--rows", "te_jax")["te_jax"]["Tokens/s"] == "out of memory"

    with pytest.raises(SystemExit, match="a row failed"):
        run(capsys, "--rows", "te_jax", "fp8", "unrouted")
    printed = capsys.readouterr()
    assert printed.out.count("failed: ValueError") == 2
    assert "a broken row" in printed.err
