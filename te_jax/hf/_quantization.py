"""What config.json says of a checkpoint's number formats. It refuses before weights are fetched."""

from collections.abc import Iterator, Mapping
from typing import Any

from te_jax._src.formats.blocks import BLOCK
from te_jax.hf._families import language_model
from te_jax.hf._settings import Settings

# For each format of compressed-tensors, its weights' type and bits, and the strategies we read.
_COMPRESSED = {
    "float-quantized": ("float", 8, ("tensor", "channel", "block")),
    "naive-quantized": ("float", 8, ("tensor", "channel", "block")),
    "pack-quantized": ("int", 4, ("group",)),
    "mxfp4-pack-quantized": ("float", 4, ("group",)),
}


def has_block_scales(config_json: Mapping[str, Any]) -> bool:
    """Whether FP8 scales must be by blocks. Raises for a format that we cannot read."""
    sections = (Settings(part, {}) for part in (config_json, language_model(config_json)))
    given = [settings.section("quantization_config") for settings in sections]
    quantization = given[0] or given[1]
    if not quantization:
        return False
    method = str(quantization.get("quant_method")).lower()
    if obstacle := next(_obstacles(method, {**config_json, **quantization}), None):
        raise NotImplementedError(
            f"This checkpoint is quantized with {method}{obstacle.rstrip()}. te_jax reads bf16, "
            "fp16, fp32, MXFP4, symmetric INT4 of compressed-tensors, and e4m3 FP8 with a scale "
            f"for each matrix, row or {BLOCK} x {BLOCK} block, so use a release in one of those"
        )
    return quantization.get("weight_block_size") is not None


def _obstacles(method: str, quantization: Mapping[str, Any]) -> Iterator[str]:
    """What follows the method's name in an error."""
    if method == "fp8":
        if (block := quantization.get("weight_block_size")) not in (None, [BLOCK, BLOCK]):
            yield f" with weight_block_size {block}"
        if "e5m2" in str(quantization.get("fmt")).lower():
            yield " in the format e5m2"
        if (experts := quantization.get("expert_dtype")) not in (None, "fp4", "fp8"):
            yield f" with expert_dtype {experts}"
    elif method == "compressed-tensors":
        settings = Settings(quantization, {})
        for name in filter(settings.section, ("transform_config", "moe_sparsity_config")):
            yield f", with a {name}"
        if settings.section("sparsity_config").get("format", "dense") != "dense":
            yield ", with a sparse format"
        groups = Settings(settings.section("config_groups"), {})
        for name in settings.section("config_groups"):
            group = groups.section(name)
            weights = Settings(group, {}).section("weights")
            if weights:
                yield from _of_weights(group.get("format") or quantization.get("format"), weights)
    elif method != "mxfp4":
        yield " "


def _of_weights(format: Any, weights: Mapping[str, Any]) -> Iterator[str]:
    if str(format) not in _COMPRESSED:
        yield f" in the format {format}"
        return
    kind, bits, strategies = _COMPRESSED[format]
    allowed: dict[str, tuple[Any, ...]] = {
        "type": (kind,),
        "num_bits": (bits,),
        "strategy": strategies,
        "symmetric": (True, None),
        "block_structure": (None, [BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"),
        "actorder": (None, False, "weight", "static"),  # The others permute the groups' columns.
    }
    for name, values in allowed.items():
        if weights.get(name) not in values:
            yield f" in the format {format} with {name} {weights.get(name)}"
