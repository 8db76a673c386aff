"""Lays one layer's tensors out as `MoEParams`."""

import dataclasses
import operator
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.core import checks
from te_jax._src.experts.params import parts_of
from te_jax._src.formats.blocks import BLOCK
from te_jax.hf import _formats
from te_jax.hf._block import PROJECTIONS, Block
from te_jax.hf._checkpoint import Checkpoint
from te_jax.hf._families import Family, read_config
from te_jax.hf._formats import Matrix
from te_jax.hf._sources import open_source

_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")


def load_moe(
    source: str | os.PathLike[str],
    layer: int,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    separate_gate: bool = False,
) -> tuple[te.MoEConfig, te.MoEParams]:
    """Loads one MoE layer of a Hugging Face checkpoint, ready for `te_jax.moe`.

    Only that layer's tensors are read, and only the shards that hold them are downloaded.

    Args:
      source: A folder with config.json and safetensors files, or a repository id on the Hub.
      layer: The transformer layer, counted from 0.
      dtype: Of the parameters. By default they are as stored: FP8 ones become
        `QuantizedWeights`, bit for bit, and MXFP4 ones bfloat16. The router and its biases are
        widened to it but never rounded, and the selection bias is at least float32.
      revision: The branch, tag or commit of a repository on the Hub. It is resolved once, so all
        of the layer comes from one commit.
      separate_gate: Whether `wi` and `bi` are `(gate, up)` pairs, however they are stored.

    Raises:
      OSError: A file is missing, or the Hub refuses it or cannot be reached.
      ValueError: The family is unknown, the layer is dense or absent, it has a tensor too many
        or too few, or a file is damaged.
      NotImplementedError: The weights are quantized in a format other than those two, or
        `separate_gate` would cut through FP8 blocks.
    """
    layer = operator.index(layer)
    if dtype is not None:
        checks.check_float_dtype("dtype", dtype)
    separate_gate = checks.as_bool("separate_gate", separate_gate)
    checkpoint = Checkpoint(open_source(source, revision))
    config_json = checkpoint.read_json("config.json")
    family, config = read_config(config_json)
    config = dataclasses.replace(config, separate_gate=separate_gate)
    by_blocks = _formats.read_quantization(config_json)
    block = Block(checkpoint, layer, family.blocks)
    params = _Reader(block, family, config, dtype, by_blocks).params()
    block.check_all_used()
    if isinstance(parts_of(params.experts.wi)[0], te.QuantizedWeights):
        config = dataclasses.replace(config, quantization="fp8")
    return config, params


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads what `config` calls for from one MoE block."""

    block: Block
    family: Family
    config: te.MoEConfig
    dtype: DTypeLike | None
    by_blocks: bool  # whether FP8 scales must be

    def params(self) -> te.MoEParams:
        config = self.config
        experts, hidden = config.num_experts, config.hidden_size
        router = self._widened(self._floats(self.block.first_of(*_ROUTERS), experts, hidden).T)
        router_bias = selection_bias = shared = shared_gate = None
        if config.use_router_bias:
            router_bias = self._widened(self._floats("router.bias", experts))
        if config.use_selection_bias:
            stored = self._floats("gate.e_score_correction_bias", experts)
            selection_bias = self._widened(stored.astype(np.float32))
        if config.shared_expert_size:
            shared = self._shared_expert()
        if config.use_shared_gate:
            shared_gate = jnp.array(
                self._floats("shared_expert_gate.weight", 1, hidden)[0], self.dtype
            )
        separate = "experts.0" in self.block or "experts.1" in self.block
        return te.MoEParams(
            router=router,
            experts=self._separate_experts() if separate else self._fused_experts(),
            router_bias=router_bias,
            selection_bias=selection_bias,
            shared=shared,
            shared_gate=shared_gate,
        )

    def _shared_expert(self) -> te.ExpertParams:
        module = "shared_experts" if "shared_experts" in self.block else "shared_expert"
        wi, wo = self._expert(module, self.config.shared_expert_size)
        return te.ExpertParams(self._gate_and_up(wi), wo.to_device(self.dtype))

    def _separate_experts(self) -> te.ExpertParams:
        """Experts that are stored as three matrices each."""
        count, width = self.config.num_experts, self.config.expert_size
        experts = zip(*(self._expert(f"experts.{i}", width) for i in range(count)), strict=True)
        wi, wo = (_formats.join(np.stack, matrices) for matrices in experts)
        return te.ExpertParams(self._gate_and_up(wi), wo.to_device(self.dtype))

    def _expert(self, module: str, width: int) -> tuple[Matrix, Matrix]:
        """One expert's gate and up projections [2F,H], and its down projection [H,F]."""
        hidden = self.config.hidden_size
        is_mixtral = any(f"{module}.{name}" in self.block for name in _MIXTRAL_PROJECTIONS)
        names = _MIXTRAL_PROJECTIONS if is_mixtral else PROJECTIONS
        shapes = (width, hidden), (width, hidden), (hidden, width)
        gate, up, down = (
            self._matrix(f"{module}.{name}.weight", shape)
            for name, shape in zip(names, shapes, strict=True)
        )
        return _formats.join(np.concatenate, [gate, up]), down

    def _fused_experts(self) -> te.ExpertParams:
        """Experts that are stored as two tensors for them all."""
        config = self.config
        experts, hidden, width = config.num_experts, config.hidden_size, config.expert_size
        first, second = "experts.gate_up_proj", "experts.down_proj"
        if "input_linear" in self.block or "output_linear" in self.block:
            first, second = "input_linear.weight", "output_linear.weight"
        wi = self._matrix(first, (experts, 2 * width, hidden), self.family.input_first)
        wi = wi._replace(values=self._in_halves(wi.values))
        wo = self._matrix(second, (experts, hidden, width), self.family.input_first)
        bi = bo = None
        if config.use_expert_bias:
            bias = self._in_halves(self._floats(f"{first}_bias", experts, 2 * width))
            parts = tuple(np.split(bias, 2, axis=-1)) if config.separate_gate else bias
            bi = jax.tree.map(lambda part: jnp.array(part, self.dtype), parts)
            bo = jnp.array(self._floats(f"{second}_bias", experts, hidden), self.dtype)
        # FP8 blocks run on from the gate half into the up half, unless one ends with the gate's.
        gated = width % BLOCK == 0
        return te.ExpertParams(self._gate_and_up(wi, gated), wo.to_device(self.dtype), bi, bo)

    def _gate_and_up(self, wi: Matrix, gated: bool = True) -> Any:
        """`wi` on the device. `gated` says whether each half has FP8 blocks of its own."""
        to_device = wi.halves_to_device if self.config.separate_gate else wi.to_device
        return to_device(self.dtype, gated=gated)

    def _in_halves(self, gate_up: np.ndarray) -> np.ndarray:
        """[E,2F,...] with the gate's half first."""
        if not self.family.interleaved:
            return gate_up
        return np.concatenate([gate_up[:, 0::2], gate_up[:, 1::2]], axis=1)

    def _widened(self, values: np.ndarray) -> jax.Array:
        """In `dtype` only if that is wider, since a rounded router would choose other experts."""
        is_wider = self.dtype is not None and np.dtype(self.dtype).itemsize > values.itemsize
        return jnp.array(values, self.dtype if is_wider else values.dtype)

    def _matrix(self, name: str, shape: tuple[int, ...], input_first: bool = False) -> Matrix:
        return _formats.read_matrix(
            self.block, name, shape, by_blocks=self.by_blocks, input_first=input_first
        )

    def _floats(self, name: str, *shape: int) -> np.ndarray:
        return self.block.read(name, shape, _formats.FLOATS)
