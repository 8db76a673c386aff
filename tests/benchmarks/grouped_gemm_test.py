"""The benchmark runs, and will not time a wrong result. Nothing here judges speed."""

import json

import jax
import numpy as np
import pytest

from benchmarks import gemm_data, gemm_peers, grouped_gemm
from benchmarks.gemm_cases import PRODUCTS, SUITES

QUICK = ["--suites", "smoke", "--runs", "2", "--rounds", "1"]


def test_it_writes_a_table_json_and_a_chart(tmp_path, capsys):
    grouped_gemm.main([*QUICK, "--peers", "te_jax", "--out", str(tmp_path)])
    table = (tmp_path / "grouped_gemm.md").read_text()
    assert table == capsys.readouterr().out
    assert "| tiny | 256 | 128 | 128 | 4 | weight_grad |" in table
    results = json.loads((tmp_path / "grouped_gemm.json").read_text())["results"]
    assert tuple(result["task"] for result in results) == PRODUCTS
    assert len(results[0]["peers"]["te_jax"]["seconds_by_run"]) == 2
    assert (tmp_path / "grouped_gemm_smoke.png").read_bytes().startswith(b"\x89PNG")


def test_fp8_is_timed_for_te_jax_alone(capsys):
    grouped_gemm.main([*QUICK, "--suites", "fp8_smoke", "--peers", "te_jax", "ragged_dot"])
    assert ") | n/a |\n\n- ragged_dot, tiny, forward: not timed in FP8" in capsys.readouterr().out


def test_a_wrong_rival_is_a_note_and_a_wrong_te_jax_ends_the_run(monkeypatch, capsys):
    wrong = gemm_peers.JaxPeer(lambda name, operands: operands.x @ operands.w[0])
    monkeypatch.setitem(gemm_peers.PEERS, "pallas", wrong)
    grouped_gemm.main([*QUICK, "--tasks", "forward", "--peers", "pallas"])
    printed = capsys.readouterr().out
    assert "| n/a |" in printed
    assert "pallas got tiny's forward wrong" in printed

    monkeypatch.setitem(gemm_peers.PEERS, "te_jax", wrong)
    with pytest.raises(RuntimeError, match="te_jax got tiny's forward wrong"):
        grouped_gemm.main([*QUICK, "--tasks", "forward", "--peers", "te_jax"])


@pytest.mark.parametrize("product", PRODUCTS)
def test_the_check_notices_one_bad_element(product):
    operands, _ = jax.jit(gemm_data.make_operands, static_argnums=0)(
        SUITES["smoke"].cases[0], jax.random.key(0)
    )
    (result,) = gemm_peers.PEERS["te_jax"].lower([product], operands).compile()(operands)
    is_right = jax.jit(gemm_data.is_right, static_argnums=0)
    assert is_right(product, operands, result)
    for error in (20, np.nan, np.inf):
        damaged = np.array(result)
        damaged.flat[5000] += error
        assert not is_right(product, operands, damaged)


@pytest.mark.parametrize("suite", SUITES)
def test_every_load_fits_its_buffer(suite):
    for case in SUITES[suite].cases:
        assert case.sizes.shape == (case.groups,)
        assert case.sizes.min() >= 0
        assert case.used_rows in (case.m, case.m // 2)
