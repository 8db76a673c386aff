"""Finds one layer's tensors in a checkpoint and lays them out as `MoEParams`."""

import dataclasses
import functools
import operator
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import te_jax as te
from te_jax.hf import _formats
from te_jax.hf._checkpoint import Checkpoint
from te_jax.hf._families import Family, read_config

# The language model's layers, whether it was saved bare, with a head or beside a vision model.
_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")


def load_moe(
    source: str | os.PathLike[str],
    layer: int,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
) -> tuple[te.MoEConfig, te.MoEParams]:
    """Loads one MoE layer of a Hugging Face checkpoint, ready for `te_jax.moe`.

    Only that layer's tensors are read, and only the shards that hold them are downloaded.

    Args:
      source: A folder with config.json and safetensors files, or a repository id on the Hub.
      layer: The transformer layer, counted from 0.
      dtype: Of the experts' weights. By default as stored, and bfloat16 for MXFP4. The router
        keeps its stored dtype, and the selection bias is float32.
      revision: The branch, tag or commit of a repository on the Hub.

    Raises:
      FileNotFoundError: A file is missing.
      ValueError: The family is unknown, the layer is dense or absent, or a file is damaged.
      NotImplementedError: The weights are quantized in a format other than MXFP4.
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, not {jnp.dtype(dtype)}")
    with Checkpoint(source, revision) as checkpoint:
        config_json = checkpoint.read_json("config.json")
        family, config = read_config(config_json)
        _formats.check_quantization(config_json)
        prefix = _find_block(checkpoint, family, operator.index(layer))
        return config, _Block(checkpoint, prefix, family, config, dtype).params()


def _find_block(checkpoint: Checkpoint, family: Family, layer: int) -> str:
    """The prefix of the names of the layer's MoE tensors."""
    layers: set[int] = set()
    dense_layers: set[int] = set()
    blocks: dict[int, str] = {}
    for name in checkpoint.files:
        if match := _LAYER.match(name):
            index = int(match[1])
            layers.add(index)
            block, _, tensor = name[match.end() :].partition(".")
            if block not in family.blocks:
                continue
            if tensor.startswith(_PROJECTIONS):
                dense_layers.add(index)
            else:
                blocks[index] = f"{match[0]}{block}."
    if layer in blocks:
        return blocks[layer]
    if layer in dense_layers:
        problem = "is dense"
    else:
        problem = "has no MoE tensors" if layer in layers else "does not exist"
    raise ValueError(
        f"Layer {layer} of {checkpoint.source} {problem}; its MoE layers are {sorted(blocks)}"
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    """Reads one MoE block. Names are relative to `prefix`; matrices come back [in,out]."""

    checkpoint: Checkpoint
    prefix: str
    family: Family
    config: te.MoEConfig
    dtype: DTypeLike | None

    def params(self) -> te.MoEParams:
        config = self.config
        experts, hidden = config.num_experts, config.hidden_size
        router = self._floats(self._first_of(*_ROUTERS), experts, hidden).T
        router_bias = selection_bias = shared = shared_gate = None
        if config.use_router_bias:
            router_bias = jnp.array(self._floats("router.bias", experts))
        if config.use_selection_bias:
            stored = self._floats("gate.e_score_correction_bias", experts)
            selection_bias = jnp.array(stored, jnp.float32)
        if config.shared_expert_size:
            module = "shared_experts" if self._has("shared_experts.") else "shared_expert"
            shared = self._to_device(*self._expert(module, config.shared_expert_size))
        elif self._has("shared_expert"):
            raise ValueError(
                f"{self.checkpoint.source} has {self.prefix}shared_experts, "
                "but its config.json has no shared expert"
            )
        if config.use_shared_gate:
            shared_gate = jnp.array(
                self._floats("shared_expert_gate.weight", 1, hidden)[0], self.dtype
            )
        separate = self._has("experts.0.") or self._has("experts.1.")
        return te.MoEParams(
            router=jnp.array(router),
            experts=self._separate_experts() if separate else self._fused_experts(),
            router_bias=router_bias,
            selection_bias=selection_bias,
            shared=shared,
            shared_gate=shared_gate,
        )

    def _separate_experts(self) -> te.ExpertParams:
        """Experts that are stored as three matrices each."""
        config = self.config
        experts = [
            self._expert(f"experts.{i}", config.expert_size) for i in range(config.num_experts)
        ]
        return self._to_device(*map(np.stack, zip(*experts, strict=True)))

    def _expert(self, module: str, width: int) -> tuple[np.ndarray, np.ndarray]:
        """One expert's wi [H,2F] and wo [F,H]."""
        hidden = self.config.hidden_size
        is_mixtral = any(self._has(f"{module}.{name}.") for name in _MIXTRAL_PROJECTIONS)
        gate, up, down = _MIXTRAL_PROJECTIONS if is_mixtral else _PROJECTIONS
        wi = np.concatenate(
            [self._floats(f"{module}.{n}.weight", width, hidden) for n in (gate, up)]
        )
        return wi.T, self._floats(f"{module}.{down}.weight", hidden, width).T

    def _fused_experts(self) -> te.ExpertParams:
        """Experts that are stored as two tensors for them all."""
        config = self.config
        experts, hidden, width = config.num_experts, config.hidden_size, config.expert_size
        is_granite = self._has("input_linear.") or self._has("output_linear.")
        first, second = (
            ("input_linear.weight", "output_linear.weight")
            if is_granite
            else ("experts.gate_up_proj", "experts.down_proj")
        )
        wi = self._in_halves(self._fused(first, hidden, 2 * width))
        wo = self._fused(second, width, hidden)
        if not config.use_expert_bias:
            return self._to_device(wi, wo)
        bi = self._in_halves(self._floats(f"{first}_bias", experts, 2 * width))
        return self._to_device(wi, wo, bi, self._floats(f"{second}_bias", experts, hidden))

    def _fused(self, name: str, inputs: int, outputs: int) -> np.ndarray:
        experts = self.config.num_experts
        if _formats.is_mxfp4(self.checkpoint, self.prefix + name):
            shape = (experts, outputs, inputs)
            return _formats.read_mxfp4(self.checkpoint, self.prefix + name, shape).swapaxes(1, 2)
        if self.family.input_first:
            return self._floats(name, experts, inputs, outputs)
        return self._floats(name, experts, outputs, inputs).swapaxes(1, 2)

    def _in_halves(self, gate_up: np.ndarray) -> np.ndarray:
        if not self.family.interleaved:
            return gate_up
        return np.concatenate([gate_up[..., 0::2], gate_up[..., 1::2]], axis=-1)

    def _to_device(self, *arrays: np.ndarray) -> te.ExpertParams:
        return te.ExpertParams(*(jax.device_put(a).astype(self.dtype or a.dtype) for a in arrays))

    def _floats(self, name: str, *shape: int) -> np.ndarray:
        return _formats.read_floats(self.checkpoint, self.prefix + name, shape)

    @functools.cached_property
    def _names(self) -> list[str]:
        names = self.checkpoint.files
        return [name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)]

    def _has(self, start: str) -> bool:
        return any(name.startswith(start) for name in self._names)

    def _first_of(self, *names: str) -> str:
        for name in names:
            if name in self._names:
                return name
        raise ValueError(
            f"{self.checkpoint.source} lacks the tensor {self.prefix}{' or '.join(names)}"
        )
