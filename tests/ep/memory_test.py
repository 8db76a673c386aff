"""The temporaries of a large step, as XLA's real GPU compiler lays them out for H100s."""

import pytest

import te_jax as te
from benchmarks.ep_memory import MODES, temporaries

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs //third_party/pypi:gpu_compiler")


@pytest.mark.parametrize("transport", ["ragged", "padded"])
def test_rounds_need_at_most_half_the_memory_of_the_worst_case(transport):
    with te.config.ep_transport(transport):
        assert temporaries(8, MODES["Rounds"]) <= temporaries(8, MODES["Worst case"]) / 2
