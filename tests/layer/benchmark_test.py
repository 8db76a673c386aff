"""The layer's benchmark, on a toy shape."""

import jax

from benchmarks import moe_cases, moe_layer


def test_prints_checked_results(capsys, monkeypatch):
    monkeypatch.setattr(moe_layer, "_DECODE_STEPS", 2)
    moe_layer.main(["--shape", "32,32,16,4,2", "--runs", "1", "--rounds", "1"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| custom")]
    assert len(rows) == 15


def test_what_each_case_saves_is_its_preactivations_and_16_bytes_a_slot():
    for case in moe_cases.CASES.values():
        operands = jax.eval_shape(lambda c=case: moe_cases.make_operands(c, jax.random.key(0)))
        slots = case.tokens * case.top_k
        expected = slots * (4 * case.expert_size + 16) + 4 * case.num_experts
        assert moe_cases.saved_bytes(case, operands) == expected
