"""An exported program gives today's results, or is refused."""

import re

import jax
import numpy as np
import pytest

from te_jax._src.core import native
from tests.core.programs import PROGRAMS
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:te_jax.*falls back to the v1")

each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
each_platform = pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
needs_cuda_build = pytest.mark.skipif(not native.library.built_with_cuda, reason="a CPU-only build")

CHANGED = "If a target has a new meaning, raise native.REVISION: see tests/core/programs.py"

# Every handler that any build has had. Never remove one.
ON_BOTH = ["route", "sort_slots", "gather_rows", "sum_slots", "slot_dots", "grouped_gemm"]
ON_BOTH += ["grouped_weight_grad", "ep_count", "ep_plan", "ep_pack", "ep_unpack"]
ON_CUDA = ["grouped_gemm_v1", "grouped_weight_grad_v1", "grouped_gemm_fp8", "experts_up"]
ON_CUDA += ["experts_up_fp8", "experts_down_grad", "experts_input_grad", "experts_weight_grad"]
ON_CUDA += ["quantize_rows_v2", "quantize_weights_v2", "experts_down_grad_fp8", "experts_down"]
ON_CUDA += ["grouped_gemm_four_bit", "experts_up_four_bit", "experts_down_grad_four_bit"]
ON_CUDA += ["few_tokens_experts", "few_tokens_layer"]
EVER = {
    "cpu": [f"te_{name}_cpu" for name in ON_BOTH] + ["te_grouped_gemm_row_by_row"],
    "cuda": [f"te_{name}_v2" for name in ON_BOTH] + [f"te_{name}" for name in ON_CUDA],
}


def signatures(module):
    """Each distinct call of ours: its target, attributes, aliases and types."""
    calls = re.findall(r"custom_call @(te_\w+)\(.*?\) (.*) : (\(.*?)(?: loc.*)?$", module, re.M)
    wanted = r"backend_config = \{.*?\}|operand_index = \d+|output_tuple_indices = \[.*?\]"
    return {(target, *re.findall(wanted, rest), types) for target, rest, types in calls}


@needs_cuda_build
def test_the_stored_programs_and_the_list_of_handlers_cover_every_target():
    calls = set().union(*(signatures(program.stored().mlir_module()) for program in PROGRAMS))
    assert {call[0] for call in calls} == set(native.TARGETS)
    assert {native.target(name) for names in EVER.values() for name in names} >= set(native.TARGETS)


@needs_cuda_build
@each_program
def test_targets_keep_their_signatures(program):
    stored, today = program.stored().mlir_module(), program.export().mlir_module()
    assert signatures(today) == signatures(stored), CHANGED


@each_platform
@each_program
def test_a_stored_program_gives_todays_results(program, platform):
    inputs = jax.device_put(program.inputs(), jax.devices(platform)[0])
    stored, today = program.stored().call(*inputs), jax.jit(program.step)(*inputs)
    # If this fails and today's results are right, a target has a new meaning: raise the revision.
    precision = "tf32" if (platform, program.dtype) == ("cuda", "float32") else program.dtype
    assert_close(stored, today, precision)


@each_platform
@pytest.mark.parametrize("revision", [*range(native.REVISION), native.REVISION + 1])
def test_a_program_of_another_revision_is_refused_before_it_runs(platform, revision):
    x = jax.device_put(np.ones(4, np.float32), jax.devices(platform)[0])
    for name in EVER[platform]:
        target = native.target(name, revision)
        check = jax.export.DisabledSafetyCheck.custom_call(target)
        function = jax.jit(jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(x.shape, x.dtype)))
        exported = jax.export.export(function, platforms=[platform], disabled_checks=[check])(x)
        # A handler that has gone belongs in native._REMOVED.
        with pytest.raises(jax.errors.JaxRuntimeError, match="export again"):
            jax.jit(exported.call).lower(x).compile()
