"""The benchmarks' timing, against a simulated clock."""

import pytest

from benchmarks import timing


@pytest.mark.parametrize("call_seconds", [1e-4, 1e-3, 5e-3])
def test_bursts_last_as_long_as_asked_although_waiting_is_slow(call_seconds, monkeypatch):
    now, burst_ends = 0.0, []

    def call():
        nonlocal now
        now += call_seconds

    def wait(_):
        nonlocal now
        now += 4e-4
        burst_ends.append(now)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now)
    result = timing.measure({"only": timing.Candidate(call, wait=wait)}, burst_seconds=0.015)
    assert burst_ends[-1] - burst_ends[-2] == pytest.approx(0.015, rel=0.1)
    assert result["only"].seconds == pytest.approx(call_seconds, rel=0.03)
