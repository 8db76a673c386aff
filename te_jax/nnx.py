"""The MoE layer as a Flax NNX module. Needs the `flax` extra."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src import flax_layers

__all__ = ["MoE", "RouterState"]


class RouterState(nnx.Variable[jax.Array]):
    """The type of the selection bias, which optimisers of `nnx.Param` leave alone."""


class MoE(nnx.Module):
    """`te_jax.moe`, holding its parameters.

    Args:
      config: The layer's shape and routing.
      rngs: Initialises the parameters, unless `params` gives them.
      params: Values to start from, such as `te_jax.hf.load_moe`'s.
      parallel: Runs the layer over the current mesh, and annotates the experts' sharding.
      dtype: Of the computation and the result; by default the input's.
      param_dtype: Of the parameters that `rngs` initialises.
      selection_bias_rate: The step of each update of the selection bias.
    """

    selection_bias: RouterState

    def __init__(
        self,
        config: te.MoEConfig,
        *,
        rngs: nnx.Rngs | None = None,
        params: te.MoEParams | None = None,
        parallel: te.ExpertParallel | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        selection_bias_rate: float = flax_layers.DEFAULT_BIAS_RATE,
    ) -> None:
        self.config = config
        self.parallel = parallel
        self.dtype = dtype
        self.selection_bias_rate = selection_bias_rate
        names = flax_layers.variable_names(config)
        if params is not None:
            values = flax_layers.flatten(params)
            if tuple(values) != names:
                raise ValueError(f"params has {list(values)}, but config needs {list(names)}.")
        elif rngs is not None:
            values = {
                name: flax_layers.initial_value(rngs.params(), name, config, param_dtype)
                for name in names
            }
        else:
            raise TypeError("MoE needs rngs, or params to start from.")
        for name, value in values.items():
            kind = RouterState if name == flax_layers.SELECTION_BIAS else nnx.Param
            axes = flax_layers.mesh_axes(name, parallel)
            setattr(self, name, kind(value, out_sharding=axes) if axes else kind(value))

    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, *, update_bias: bool = False
    ) -> tuple[jax.Array, te.MoEStats]:
        """Maps x [...,H] to the same shape. The losses are in the statistics, unscaled.

        With `update_bias`, the selection bias then takes a step towards an even load.
        """
        names = flax_layers.variable_names(self.config)
        params = flax_layers.unflatten({name: getattr(self, name)[...] for name in names})
        x = jnp.asarray(x, self.dtype)
        y, stats = te.moe(x, params, self.config, mask=mask, parallel=self.parallel)
        if update_bias and params.selection_bias is not None:
            self.selection_bias[...] = te.update_selection_bias(
                params.selection_bias, stats.counts, self.selection_bias_rate
            )
        return y, stats
