"""The grouped GEMM benchmark's shapes and loads."""

import dataclasses
from collections.abc import Callable

import numpy as np

# A task is one product, or all three as one program.
FORWARD, INPUT_GRAD, WEIGHT_GRAD = PRODUCTS = ("forward", "input_grad", "weight_grad")
VALUE_AND_GRAD = "value_and_grad"

# The rows that each expert of one Granite 3.1 1B-A400M layer got from 512 tokens of English.
_GRANITE_SIZES = (
    *(3, 235, 123, 190, 47, 7, 93, 13, 512, 1, 13, 13, 42, 512, 262, 13),
    *(7, 6, 4, 512, 190, 91, 27, 136, 9, 257, 0, 39, 109, 192, 222, 216),
)


def uneven(rows: int, groups: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    share = rng.lognormal(0, 0.5, groups)
    return rng.multinomial(rows, share / share.sum())


def one_dominant(rows: int, groups: int) -> np.ndarray:
    """One group has nearly every row."""
    sizes = uneven(rows // 32, groups)
    sizes[groups // 2] += rows - sizes.sum()
    return sizes


def half_empty(rows: int, groups: int) -> np.ndarray:
    sizes = np.zeros(groups, int)
    sizes[::2] = uneven(rows, len(sizes[::2]))
    return sizes


def half_unused(rows: int, groups: int) -> np.ndarray:
    """The buffer's second half belongs to no group, as after an expert-parallel exchange."""
    return uneven(rows // 2, groups)


def granite(rows: int, groups: int) -> np.ndarray:
    """Real routing's shares, scaled to `rows`."""
    share = np.resize(_GRANITE_SIZES, groups)
    return np.random.default_rng(0).multinomial(rows, share / share.sum())


@dataclasses.dataclass(frozen=True)
class Case:
    """lhs [m,k] times rhs [groups,k,n]."""

    name: str
    m: int
    k: int
    n: int
    groups: int
    load: Callable[[int, int], np.ndarray] = uneven
    dtype: str = "bfloat16"
    fp8: bool = False  # The grouped operands come quantised; the dense ones keep `dtype`.

    @property
    def sizes(self) -> np.ndarray:
        return self.load(self.m, self.groups).astype(np.int32)

    @property
    def used_rows(self) -> int:
        return int(self.sizes.sum())


@dataclasses.dataclass(frozen=True)
class Suite:
    tasks: tuple[str, ...]
    cases: tuple[Case, ...]
    unit: str = "TFLOP/s"  # Or "TB/s", of the weights that have rows, or "ms".


SUITES = {
    "training": Suite(
        PRODUCTS,
        (
            Case("mixtral_up", 16384, 4096, 28672, 8),
            Case("mixtral_down", 16384, 14336, 4096, 8),
            Case("dsv3_up", 32768, 7168, 4096, 8),
            Case("dsv3_down", 32768, 2048, 7168, 8),
            Case("gptoss_up", 32768, 2880, 5760, 32),
            Case("gptoss_down", 32768, 2880, 2880, 32),
            Case("qwen3_up", 131072, 2048, 1536, 128),
            Case("qwen3_down", 131072, 768, 2048, 128),
            Case("fine_up", 196608, 1536, 512, 128),
            Case("fine_down", 196608, 256, 1536, 128),
        ),
    ),
    "prefill": Suite((FORWARD,), (Case("qwen3_prefill", 16384, 2048, 1536, 128),)),
    "decode": Suite(
        (FORWARD,),
        (
            Case("qwen3_decode", 512, 2048, 1536, 128),
            Case("gptoss_decode", 128, 2880, 5760, 32),
            Case("mixtral_decode", 64, 4096, 28672, 8),
        ),
        unit="TB/s",
    ),
    "more_models": Suite(
        PRODUCTS,
        (
            Case("olmoe_up", 65536, 2048, 2048, 64),
            Case("dsv2_lite_up", 49152, 2048, 2816, 64),
            Case("dsv2_lite_down", 49152, 1408, 2048, 64),
            Case("qwen3_235b_up", 32768, 4096, 3072, 16),
            Case("qwen3_next_down", 163840, 512, 2048, 512),
            Case("llama4_scout_down", 16384, 8192, 5120, 16),
        ),
    ),
    "hard_loads": Suite(
        PRODUCTS,
        (
            Case("one_dominant", 131072, 2048, 1536, 128, one_dominant),
            Case("half_empty", 131072, 2048, 1536, 128, half_empty),
            Case("half_unused", 131072, 2048, 1536, 128, half_unused),
            Case("granite_routing", 131072, 1024, 1024, 32, granite),
        ),
    ),
    "other_paths": Suite(
        PRODUCTS,
        (
            Case("float16", 32768, 2048, 2048, 16, dtype="float16"),
            Case("float32", 32768, 2048, 2048, 16, dtype="float32"),
            Case("odd_widths", 32768, 2047, 2049, 16),
        ),
    ),
    "cpu": Suite(
        (VALUE_AND_GRAD,),
        tuple(Case(f"groups_{g}", 2048, 256, 256, g, dtype="float32") for g in (8, 64, 256)),
        unit="ms",
    ),
    # Checks the benchmark itself, in seconds, on any device.
    "smoke": Suite(PRODUCTS, (Case("tiny", 256, 128, 128, 4, half_unused),), unit="ms"),
}


def _in_fp8(suite: str) -> tuple[Case, ...]:
    """gpt-oss is left out because other libraries need widths that are multiples of 128."""
    cases = [case for case in SUITES[suite].cases if not case.name.startswith("gptoss")]
    return tuple(dataclasses.replace(case, fp8=True) for case in cases)


SUITES["fp8"] = Suite((FORWARD,), _in_fp8("training"))
SUITES["fp8_prefill"] = Suite((FORWARD,), _in_fp8("prefill"))
SUITES["fp8_decode"] = Suite((FORWARD,), _in_fp8("decode"), unit="TB/s")
SUITES["fp8_smoke"] = Suite((FORWARD,), _in_fp8("smoke"), unit="ms")
