"""The MoE layer as a Flax Linen module. Needs the `flax` extra."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src import flax_layers

__all__ = ["MoE"]

_STATE = "router_state"


class MoE(nn.Module):
    """`te_jax.moe`. The selection bias is in the collection "router_state", the rest in "params".

    Attributes:
      config: The layer's shape and routing.
      parallel: Runs the layer over the current mesh, and annotates the experts' sharding.
      dtype: Of the computation and the result; by default the input's.
      param_dtype: Of the parameters.
      selection_bias_rate: The step of each update of the selection bias.
    """

    config: te.MoEConfig
    parallel: te.ExpertParallel | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    selection_bias_rate: float = flax_layers.DEFAULT_BIAS_RATE

    @staticmethod
    def variables_from(params: te.MoEParams) -> dict[str, Any]:
        """The variables for `apply` that hold `params`, such as `te_jax.hf.load_moe`'s."""
        leaves = flax_layers.flatten(params)
        bias = leaves.pop(flax_layers.SELECTION_BIAS, None)
        state = {} if bias is None else {_STATE: {flax_layers.SELECTION_BIAS: bias}}
        return {"params": leaves, **state}

    @nn.compact
    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, *, update_bias: bool = False
    ) -> tuple[jax.Array, te.MoEStats]:
        """Maps x [...,H] to the same shape. The losses are in the statistics, unscaled.

        With `update_bias`, the selection bias then takes a step towards an even load, for which
        "router_state" must be mutable.
        """
        leaves = {}
        bias = None
        for name in flax_layers.variable_names(self.config):
            if name == flax_layers.SELECTION_BIAS:
                bias = self.variable(_STATE, name, jnp.zeros, self.config.num_experts, jnp.float32)
                leaves[name] = bias.value
            else:
                leaves[name] = self._parameter(name)
        x = jnp.asarray(x, self.dtype)
        params = flax_layers.unflatten(leaves)
        y, stats = te.moe(x, params, self.config, mask=mask, parallel=self.parallel)
        if update_bias and bias is not None and not self.is_initializing():
            bias.value = te.update_selection_bias(
                bias.value, stats.counts, self.selection_bias_rate
            )
        return y, stats

    @nn.nowrap
    def _parameter(self, name: str) -> Any:
        init: Any = functools.partial(
            flax_layers.initial_value, name=name, config=self.config, dtype=self.param_dtype
        )
        axes = flax_layers.mesh_axes(name, self.parallel)
        return self.param(name, nn.with_partitioning(init, axes) if axes else init)
