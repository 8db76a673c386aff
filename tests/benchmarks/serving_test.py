"""The serving benchmark, on a toy shape."""

import pytest

from benchmarks import serving

TOY = ["--shape", "32,32,4,2", "--tokens", "512", "--runs", "1", "--rounds", "1", "--burst", "1e-3"]


def test_prints_checked_results_and_their_floor(capsys):
    serving.main([*TOY, "--formats", "mxfp4", "--batch_invariant"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "custom" in line]
    assert [row[2] for row in rows] == [serving.OURS, serving.INVARIANT, "floor"]


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(serving, "serve", lambda cell, batches, params: batches)
    with pytest.raises(RuntimeError, match="relative error"):
        serving.main([*TOY, "--formats", "bf16"])
