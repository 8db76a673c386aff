"""The MoE layer as a Flax NNX module. Needs the `flax` extra."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core.spmd import get_logical_axis_rules
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.layer import flax_bias, flax_lora, flax_sharding, flax_variables
from te_jax._src.layer.flax_sharding import LogicalAxes, Names
from te_jax._src.layer.flax_variables import SELECTION_BIAS, Initializer
from te_jax._src.layer.lora import DEFAULT_ALPHA

__all__ = ["MoE", "Quantized", "RouterState"]


class RouterState(nnx.Variable[jax.Array]):
    """The type of the selection bias, which optimisers of `nnx.Param` leave alone."""


class Quantized(nnx.Variable[te.QuantizedWeights]):
    """The type of quantised weights, which optimisers of `nnx.Param` leave alone."""


class MoE(nnx.Module):
    """`te_jax.moe`, holding its parameters.

    Args:
      config: The layer's shape and routing.
      rngs: Initialises the parameters, unless `params` gives them.
      params: Values to start from, such as `te_jax.hf.load_moe`'s.
      parallel: Runs the layer over the current mesh, and annotates the experts' sharding.
      dtype: Of the computation and the result; by default the input's.
      param_dtype: Of the parameters; by default that of `params`, or else float32. The selection
        bias is always float32.
      selection_bias_rate: The step of each update of the selection bias.
      axis_name: The axes of an enclosing `pmap`, `shard_map` or `vmap` that hold replicas of the
        layer, whose counts an update of the bias sums. `()` says that there are none.
      kernel_init: Initialises every weight but the biases. It is called for one [in, out] matrix at
        a time, such as one expert's gate. By default the weights are as `te_jax.init_moe`'s.
      logical_axes: The names that Flax's logical axis rules have for "experts", "hidden" and
        "width". They annotate the variables in place of `parallel`'s mesh axes.
      lora_rank: If not 0, the routed experts get a LoRA of this rank, as `nnx.LoRAParam`s.
      lora_alpha: As in `te_jax.init_lora`.
    """

    selection_bias: RouterState
    axis_name: flax_bias.AxisName | None = None  # For layers that were pickled without one.
    lora_rank: int = 0  # Likewise

    def __init__(
        self,
        config: te.MoEConfig,
        *,
        rngs: nnx.Rngs | None = None,
        params: te.MoEParams | None = None,
        parallel: te.ExpertParallel | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        selection_bias_rate: float = flax_bias.DEFAULT_RATE,
        axis_name: flax_bias.AxisName | None = None,
        kernel_init: Initializer | None = None,
        logical_axes: LogicalAxes | None = None,
        lora_rank: int = 0,
        lora_alpha: float = DEFAULT_ALPHA,
    ) -> None:
        flax_lora.check_settings(lora_rank, lora_alpha)
        flax_variables.check_param_dtype(param_dtype)
        flax_variables.check_kernel_init(kernel_init)
        flax_sharding.check_logical_axes(logical_axes, parallel)
        if parallel and jax.sharding.get_abstract_mesh().empty and nnx.using_eager_sharding():
            raise ValueError("parallel needs a mesh: make the layer under jax.set_mesh(mesh).")
        self.config = config
        self.parallel = parallel
        self.dtype = dtype
        self.selection_bias_rate = selection_bias_rate
        self.axis_name = flax_bias.as_axis_names(axis_name)

        def annotation(name: str) -> Names:
            if logical_axes:
                return flax_sharding.logical_names(name, logical_axes)
            return flax_sharding.mesh_axes(name, parallel)

        def mesh_axes(name: str) -> Names:
            return _mesh_axes(name, annotation(name), parallel)

        def place(name: str, value: Any) -> Any:
            axes = flax_sharding.as_stored(name, mesh_axes(name), value)
            return flax_sharding.on_mesh(value, axes, parallel)

        names = flax_variables.variable_names(config)
        if params is not None:
            values = flax_variables.given_values(params, param_dtype, place)
            if tuple(values) != names:
                raise ValueError(f"params has {list(values)}, but config needs {list(names)}.")
        elif rngs is not None:
            initial = flax_variables.initial_values(
                rngs.params, config, param_dtype, kernel_init, mesh_axes
            )
            values = {name: place(name, initial(name)) for name in names}
        else:
            raise TypeError("MoE needs rngs, or params to start from.")
        kinds: dict[str, Any] = {SELECTION_BIAS: RouterState}
        if lora_rank:
            if rngs is None:
                raise TypeError("With lora_rank, MoE needs rngs, even if it has params.")
            self.lora_rank, self.lora_alpha = lora_rank, lora_alpha
            initial = flax_lora.initial_values(rngs.params, config, lora_rank)
            for name in flax_lora.variable_names(config, lora_rank):
                values[name], kinds[name] = place(name, initial(name)), nnx.LoRAParam
        for name, value in values.items():
            kind = Quantized if isinstance(value, te.QuantizedWeights) else nnx.Param
            variable = kinds.get(name, kind)(value)
            if axes := flax_sharding.as_stored(name, annotation(name), value):
                # Given to the constructor, they would need the rules, and one kind of mesh axis.
                variable.set_metadata(out_sharding=axes)
            setattr(self, name, variable)

    def to_params(self) -> te.MoEParams:
        """The layer's current values, as `te_jax.moe` and `params=` take them."""
        names = flax_variables.variable_names(self.config)
        return flax_variables.unflatten({name: _value_of(getattr(self, name)) for name in names})

    def to_lora(self) -> te.LoRA | None:
        """The layer's current LoRA, if it has one, as `te_jax.merge_lora` takes it."""
        names = flax_lora.variable_names(self.config, self.lora_rank)
        values = {name: getattr(self, name)[...] for name in names}
        return flax_lora.unflatten(values, self.lora_alpha) if values else None

    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array | None = None,
        *,
        update_bias: bool = False,
        expert_ids: jax.Array | None = None,
        return_routing: bool = False,
        router_input: jax.Array | None = None,
        prepared: te.PreparedWeights | None = None,
        totals: Mapping[Any, Any] | te.MoEParams | None = None,
    ) -> tuple[jax.Array, te.MoEStats]:
        """Maps x [...,H] to the same shape. The losses are in the statistics, unscaled.

        With `update_bias`, the selection bias then takes a step towards an even load, which is
        that of `expert_ids` if they are given. `totals` is this layer's part of a state of
        references. The other arguments are as in `te_jax.moe`.
        """
        params = self.to_params()
        y, stats = te.moe(
            jnp.asarray(x, self.dtype),
            params,
            self.config,
            mask=mask,
            parallel=self.parallel,
            expert_ids=expert_ids,
            return_routing=return_routing,
            router_input=router_input,
            prepared=prepared,
            totals=flax_variables.totals_from(totals),
            lora=self.to_lora(),
        )
        if update_bias and params.selection_bias is not None:
            bias = flax_bias.updated_bias(
                params.selection_bias, stats.counts, self.selection_bias_rate, self.axis_name
            )
            self.selection_bias.set_value(bias)  # Assigning to [...] would keep a narrow dtype.
        return y, stats


def _value_of(variable: Any) -> Any:
    return variable.get_value() if isinstance(variable, Quantized) else variable[...]


def _mesh_axes(name: str, names: Names, parallel: te.ExpertParallel | None) -> Names:
    """Where a variable annotated with `names` goes. NNX takes a name with no rule for an axis."""
    rules = dict(get_logical_axis_rules())
    axes = tuple(jax.P(*(rules.get(entry, entry) for entry in names)))
    mesh_axes = jax.sharding.get_abstract_mesh().axis_names
    if not rules and not any(axis in mesh_axes for axis in axes):  # The rules may come later.
        return flax_sharding.mesh_axes(name, parallel)
    flax_sharding.check_split(name, names, axes, parallel)
    return axes
