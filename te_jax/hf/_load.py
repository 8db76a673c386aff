"""Finds one layer's tensors in a checkpoint and lays them out as `MoEParams`."""

import dataclasses
import functools
import operator
import os
import re

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.base.quantized import BLOCK
from te_jax.hf import _formats
from te_jax.hf._checkpoint import Checkpoint
from te_jax.hf._families import Family, read_config
from te_jax.hf._formats import Matrix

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
      dtype: Of the experts' weights. By default they are as stored: FP8 ones become
        `QuantizedWeights`, bit for bit, and MXFP4 ones bfloat16. The router keeps its stored
        dtype, and the selection bias is float32.
      revision: The branch, tag or commit of a repository on the Hub.

    Raises:
      FileNotFoundError: A file is missing.
      ValueError: The family is unknown, the layer is dense or absent, or a file is damaged.
      NotImplementedError: The weights are quantized in a format other than those two.
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, not {jnp.dtype(dtype)}")
    checkpoint = Checkpoint(source, revision)
    config_json = checkpoint.read_json("config.json")
    family, config = read_config(config_json)
    _formats.check_quantization(config_json)
    prefix = _find_block(checkpoint, family, operator.index(layer))
    params = _Block(checkpoint, prefix, family, config, dtype).params()
    if isinstance(params.experts.wi, te.QuantizedWeights):
        config = dataclasses.replace(config, quantization="fp8")
    return config, params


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
    """Reads one MoE block. Names are relative to `prefix`."""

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
            shared = self._shared_expert()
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

    def _shared_expert(self) -> te.ExpertParams:
        module = "shared_experts" if self._has("shared_experts.") else "shared_expert"
        wi, wo = self._expert(module, self.config.shared_expert_size)
        return te.ExpertParams(wi.to_device(self.dtype, gated=True), wo.to_device(self.dtype))

    def _separate_experts(self) -> te.ExpertParams:
        """Experts that are stored as three matrices each."""
        count, width = self.config.num_experts, self.config.expert_size
        experts = zip(*(self._expert(f"experts.{i}", width) for i in range(count)), strict=True)
        wi, wo = (_formats.join(np.stack, matrices) for matrices in experts)
        return te.ExpertParams(wi.to_device(self.dtype, gated=True), wo.to_device(self.dtype))

    def _expert(self, module: str, width: int) -> tuple[Matrix, Matrix]:
        """One expert's gate and up projections [2F,H], and its down projection [H,F]."""
        hidden = self.config.hidden_size
        is_mixtral = any(self._has(f"{module}.{name}.") for name in _MIXTRAL_PROJECTIONS)
        names = _MIXTRAL_PROJECTIONS if is_mixtral else _PROJECTIONS
        shapes = (width, hidden), (width, hidden), (hidden, width)
        gate, up, down = (
            _formats.read_matrix(self.checkpoint, f"{self.prefix}{module}.{name}.weight", shape)
            for name, shape in zip(names, shapes, strict=True)
        )
        return _formats.join(np.concatenate, [gate, up]), down

    def _fused_experts(self) -> te.ExpertParams:
        """Experts that are stored as two tensors for them all."""
        config = self.config
        experts, hidden, width = config.num_experts, config.hidden_size, config.expert_size
        first, second = "experts.gate_up_proj", "experts.down_proj"
        if self._has("input_linear.") or self._has("output_linear."):
            first, second = "input_linear.weight", "output_linear.weight"
        read = functools.partial(
            _formats.read_matrix, self.checkpoint, input_first=self.family.input_first
        )
        wi = read(self.prefix + first, (experts, 2 * width, hidden))
        wi = wi._replace(values=self._in_halves(wi.values))
        wo = read(self.prefix + second, (experts, hidden, width))
        bi = bo = None
        if config.use_expert_bias:
            gate_up_bias = self._floats(f"{first}_bias", experts, 2 * width)
            bi = jnp.array(self._in_halves(gate_up_bias), self.dtype)
            bo = jnp.array(self._floats(f"{second}_bias", experts, hidden), self.dtype)
        # FP8 blocks run on from the gate half into the up half, unless one ends with the gate's.
        gated = width % BLOCK == 0
        return te.ExpertParams(
            wi.to_device(self.dtype, gated=gated), wo.to_device(self.dtype), bi, bo
        )

    def _in_halves(self, gate_up: np.ndarray) -> np.ndarray:
        """[E,2F,...] with the gate's half first."""
        if not self.family.interleaved:
            return gate_up
        return np.concatenate([gate_up[:, 0::2], gate_up[:, 1::2]], axis=1)

    def _floats(self, name: str, *shape: int) -> np.ndarray:
        return self.checkpoint.read(self.prefix + name, shape, _formats.FLOATS)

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
