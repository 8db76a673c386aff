"""Finds out in which format a block stores some weights, from its tensors' names and dtypes."""

import math

import numpy as np

from te_jax._src.formats.blocks import BLOCK, num_blocks
from te_jax._src.formats.quantized import E4M3
from te_jax.hf._block import Block
from te_jax.hf._formats import E2M1, FLOATS, INT4, SCALES, Array, Weights

Shape = tuple[int, ...]
_MXFP4_GROUP = 32
_PACKED_SUFFIXES = ("_blocks", "_scales", "_packed")


def is_present(block: Block, name: str) -> bool:
    return any(name + suffix in block for suffix in ("", *_PACKED_SUFFIXES))


def find_floats(block: Block, name: str, shape: tuple[int, int, int], *stored: Shape) -> Weights:
    """A tensor that is never quantised, with one of the shapes `stored`, seen as `shape`."""
    tensor = block.take(name, FLOATS, *stored)
    return Weights(block.full_name(name), Array(tensor, FLOATS[tensor.dtype], shape))


def find_weights(
    block: Block, name: str, shape: Shape, *, by_blocks: bool, input_first: bool = False
) -> Weights:
    """The weights `name` of `shape` [outputs,inputs] or [E,outputs,inputs], in whichever format."""
    *leading, outputs, inputs = shape
    module = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    if f"{name}_blocks" in block or f"{name}_scales" in block:  # GPT-OSS
        stored = (*leading, outputs, inputs // _MXFP4_GROUP, _MXFP4_GROUP // 2)
        return _four_bit(block, f"{name}_blocks", stored, f"{name}_scales", shape)
    if f"{name}_packed" in block:  # compressed-tensors
        block.skip(f"{name}_shape")
        each = 8 if block.peek(f"{name}_packed").dtype == "I32" else 2
        stored = (*leading, outputs, inputs // each)
        return _four_bit(block, f"{name}_packed", stored, f"{name}_scale", shape)
    if f"{module}scale" in block and block.peek(name).dtype in ("I8", "U8"):  # DeepSeek-V4
        return _four_bit(block, name, (*leading, outputs, inputs // 2), f"{module}scale", shape)

    dtypes = FLOATS | {"F8_E4M3": E4M3}
    tensor = block.take(name, dtypes, (*leading, inputs, outputs) if input_first else shape)
    values = Array(tensor, dtypes[tensor.dtype], (math.prod(leading), outputs, inputs), input_first)
    if values.dtype != E4M3:
        return Weights(block.full_name(name), values)
    # te_jax scales activations as they come, so it needs no scale that was calibrated for them.
    block.skip(f"{module}input_scale", f"{module}activation_scale")
    # Despite their names, all of them multiply the values.
    scales = block.first_of(f"{name}_scale_inv", f"{name}_scale", f"{module}scale")
    return _fp8(block, block.full_name(name), values, scales, tuple(leading), by_blocks)


def _fp8(
    block: Block, name: str, values: Array, scales: str, leading: Shape, by_blocks: bool
) -> Weights:
    experts, outputs, inputs = values.shape
    stored = block.peek(scales).shape
    is_one_each = stored[:1] == leading and math.prod(stored) == experts
    by_rows = (*leading, 1, outputs) if values.input_first else (*leading, outputs, 1)
    if not by_blocks and (math.prod(stored) == 1 or is_one_each):
        grid, size = (math.prod(stored), 1, 1), (outputs, inputs)
    elif not by_blocks and stored == by_rows:
        grid, size = (experts, outputs, 1), (1, inputs)
    elif values.input_first:
        raise NotImplementedError(
            f"{name} in {block.source} is stored inputs first, "
            "and te_jax reads such FP8 weights only with one scale for each matrix or output"
        )
    else:
        grid, size = (experts, num_blocks(outputs), num_blocks(inputs)), (BLOCK, BLOCK)
        stored = (*leading, *grid[1:])
    tensor = block.take(scales, SCALES, stored)
    return Weights(name, values, Array(tensor, SCALES[tensor.dtype], grid), size)


def _four_bit(block: Block, name: str, stored: Shape, scales: str, shape: Shape) -> Weights:
    """Eight in an int32 are INT4, in groups of any size. Two in a byte are MXFP4."""
    *leading, outputs, inputs = shape
    tensor = block.take(name, ("U8", "I8", "I32"), stored)
    is_int4, group = tensor.dtype == "I32", _MXFP4_GROUP
    if is_int4 and (groups := math.prod(block.peek(scales).shape[-1:])):
        group = max(inputs // groups, 1)
    if inputs % math.lcm(group, 8):
        raise NotImplementedError(
            f"{block.full_name(name)} in {block.source} has {inputs} inputs, "
            f"which are not whole groups of {math.lcm(group, 8)}"
        )
    dtypes = FLOATS if is_int4 else ("U8", "F8_E8M0")
    of_scales = block.take(scales, dtypes, (*leading, outputs, inputs // group))
    experts = math.prod(leading)
    return Weights(
        block.full_name(name),
        Array(tensor, np.uint8, (experts, outputs, inputs // 2)),
        Array(of_scales, SCALES[of_scales.dtype], (experts, outputs, inputs // group)),
        (1, group),
        INT4 if is_int4 else E2M1,
    )
