"""The LoRA benchmark, on a tiny shape."""

import pytest

from benchmarks import lora_step, timing, training

pytestmark = pytest.mark.usefixtures("on_cpu")


def run(capsys, *flags):
    """The cells of the table's rows."""
    lora_step.main(["--shape=32,32,32,2,2", "--runs=1", *flags])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[1:]]


def test_the_layers_steps_pass_their_check_and_are_compared_with_full_training(capsys):
    rows = run(capsys, "--suites=layer", "--rounds=1")
    assert [row[0] for row in rows] == [lora_step.FULL, lora_step.LORA, lora_step.LORA_MXFP4]
    for _, microseconds, ratio, _ in rows:
        assert float(ratio) == pytest.approx(float(microseconds) / float(rows[0][1]), rel=0.05)


def test_the_model_learns(capsys):
    ((tokens, *_, losses),) = run(capsys, "--suites=model", "--layers=2", "--tokens=16")
    first, last = map(float, losses.split(" to "))
    assert tokens == "16"
    assert last < first


def test_kernels_are_ranked_by_their_time_in_one_call():
    calls = timing.PROFILED_CALLS
    lines = training.ranked_kernels("Step", {"short": [1e3] * 2 * calls, "long": [6e3] * calls})
    assert list(lines)[2:] == [
        "| `long` | 1 | 6 | 75.0% |",
        "| `short` | 2 | 2 | 25.0% |",
        "| `All` | 3 | 8 | 100.0% |",
    ]
