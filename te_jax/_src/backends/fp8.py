"""FP8 on one device: quantising, the H100's product, and its emulation everywhere else."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.backends import native_gemm, reference_gemm
from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.routing_reference import take
from te_jax._src.backends.select import Problem, select_grouped_gemm
from te_jax._src.base import quantized
from te_jax._src.base.options import Options
from te_jax._src.base.quantized import BLOCK, FP8, QuantizedRows, QuantizedWeights

FP8_KERNEL = "wgmma_fp8"
_LARGEST_FP8 = 448
_TINY = 2.0**-100  # Keeps the scale of a block of zeros invertible.


def select_fp8(problem: Problem, target: Target, options: Options) -> Choice:
    """The FP8 kernel where V2 would run wgmma, or else a backend for the dequantised operands."""
    problem = dataclasses.replace(
        problem, dtype=np.dtype(jnp.bfloat16), full_precision=False, quantization="fp8"
    )
    choice = select_grouped_gemm(problem, target, options)
    if choice.kernel == "wgmma":
        reason = "wgmma FP8 kernel: e4m3 on compute capability 9.0"
        return dataclasses.replace(choice, reason=reason, kernel=FP8_KERNEL)
    reason = f"FP8 is emulated on dequantised operands, without FP8 tensor cores; {choice.reason}"
    return dataclasses.replace(choice, reason=reason)


def _round(blocks: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The values and scales of blocks that extend along `axes`."""
    blocks = blocks.astype(jnp.float32)
    # Magnitudes order like their bits, with NaN last. XLA's floating-point maximum can drop a NaN.
    bits = jax.lax.bitcast_convert_type(jnp.abs(blocks), jnp.int32).max(axes, keepdims=True)
    largest = jax.lax.bitcast_convert_type(bits, jnp.float32)
    scales = jnp.where(largest < _TINY, _TINY, largest) * np.float32(1 / _LARGEST_FP8)
    return (blocks * (1 / scales)).astype(FP8), scales.squeeze(axes)


def quantize_rows(
    choice: Choice,
    results: QuantizedRows,
    x: jax.Array,
    row_slots: jax.Array | None = None,
    slot_rows: jax.Array | None = None,
) -> QuantizedRows:
    """x [T,K] -> each of its rows, or, given a plan's two maps, each sorted row's token."""
    if choice.backend == "v2" and x.size and results.values.size:
        call = jax.ffi.ffi_call("te_quantize_rows_v2", list(results))
        return QuantizedRows(*call(x, native_gemm.or_empty(slot_rows, np.int32)))
    kb, padded_k = results.scales.shape[0], results.values.shape[1]
    values, scales = _round(quantized.pad_to(x, BLOCK).reshape(len(x), kb, BLOCK), (2,))
    rows = QuantizedRows(values.reshape(len(x), kb * BLOCK)[:, :padded_k], scales.T)
    if row_slots is None or slot_rows is None:
        return rows
    return sort_rows(rows, row_slots, slot_rows)


def sort_rows(rows: QuantizedRows, row_slots: jax.Array, slot_rows: jax.Array) -> QuantizedRows:
    """Each sorted row's token, given a plan's two maps, and zeros in the unused rows."""
    tokens = row_slots // slot_rows.shape[1]
    return QuantizedRows(take(rows.values, tokens), take(rows.scales.T, tokens).T)


def quantize_weights(
    choice: Choice, results: Sequence[jax.ShapeDtypeStruct], weights: jax.Array, gated: bool
) -> Sequence[jax.Array]:
    """[..., K, N] -> values [..., N, padded K] and scales [..., blocks of N, blocks of K]."""
    *leading, k, n = weights.shape
    if choice.backend == "v2" and weights.size:
        stack = weights.reshape(-1, k, n)
        types = [t.update(shape=(len(stack), *t.shape[-2:])) for t in results]
        outputs = jax.ffi.ffi_call("te_quantize_weights_v2", types)(stack, gated=gated)
        return [output.reshape(t.shape) for output, t in zip(outputs, results, strict=True)]
    nb, kb = results[1].shape[-2:]
    weights = weights.mT
    weights = quantized.pad_halves(weights, -2) if gated else quantized.pad_to(weights, BLOCK, -2)
    blocks = quantized.pad_to(weights, BLOCK).reshape(*leading, nb, BLOCK, kb, BLOCK)
    values, scales = _round(blocks, (-3, -1))
    values = values.reshape(*leading, nb * BLOCK, kb * BLOCK)[..., : results[0].shape[-1]]
    return quantized.unpad_halves(values, n, -2) if gated else values[..., :n, :], scales


def product(
    choice: Choice,
    result: jax.ShapeDtypeStruct,
    lhs: QuantizedRows,
    rhs: QuantizedWeights,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
    *,
    sm_margin: int,
) -> jax.Array:
    """lhs [M,K], ungated rhs [G,K,N], bias [G,N] -> [M,N]. Both have the same padded K."""
    if choice.kernel == FP8_KERNEL:
        scratch = native_gemm.product_scratch(rhs.shape[0])
        return jax.ffi.ffi_call("te_grouped_gemm_fp8", [result, scratch])(
            *lhs,
            *rhs.to_blocks(),
            sizes,
            native_gemm.or_empty(offset, np.int32),
            native_gemm.or_empty(bias, result.dtype),
            sm_margin=np.int32(sm_margin),
        )[0]

    # bfloat16 is twice as fast on a GPU, and loses no more than rounding the result to it does.
    on_gpu = choice.backend in ("v1", "v2")
    dtype = jnp.bfloat16 if on_gpu and result.dtype == jnp.bfloat16 else jnp.float32
    operands = lhs.dequantize(dtype), rhs.dequantize(dtype).mT, sizes, offset, bias
    if choice.backend == "reference":
        return reference_gemm.product(*operands, transpose_rhs=True, out_dtype=result.dtype)
    return native_gemm.product(
        choice,
        result.update(dtype=dtype),
        *operands,
        transpose_rhs=True,
        full_precision=False,
        sm_margin=sm_margin,
    ).astype(result.dtype)
