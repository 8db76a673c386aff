"""The MoE layer as a Flax Linen module. Needs the `flax` extra."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.core.meshes import axes_of
from te_jax._src.layer import flax_bias, flax_lora, flax_sharding, flax_variables
from te_jax._src.layer.flax_sharding import LogicalAxes, Names
from te_jax._src.layer.flax_variables import SELECTION_BIAS, Initializer
from te_jax._src.layer.lora import DEFAULT_ALPHA

__all__ = ["MoE"]

_STATE = "router_state"
_LORA = "lora"


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How a module's variables are annotated and split, under the active logical axis rules."""

    parallel: te.ExpertParallel | None = None
    logical_axes: LogicalAxes | None = None

    def names(self, name: str) -> Names:
        if self.logical_axes:
            return flax_sharding.logical_names(name, self.logical_axes)
        # A box is a level of the stored tree, where a shared expert has none without tensor axes.
        if name.startswith("shared_") and not (self.parallel and self.parallel.tensor_axes):
            return ()
        axes = flax_sharding.mesh_axes(name, self.parallel)
        return tuple(map(_logical_name, axes)) if nn.get_logical_axis_rules() else axes

    def mesh_axes(self, name: str) -> Names:
        if self.logical_axes and nn.get_logical_axis_rules():
            return self.resolve(name, self.names(name))
        return flax_sharding.mesh_axes(name, self.parallel)

    def place(self, name: str, value: Any) -> Any:
        axes = flax_sharding.as_stored(name, self.mesh_axes(name), value)
        return flax_sharding.on_mesh(value, axes, self.parallel)

    def box(self, name: str, value: Any) -> Any:
        if not (names := self.names(name)):
            return value
        is_logical = self.logical_axes or names != flax_sharding.mesh_axes(name, self.parallel)
        names = flax_sharding.as_stored(name, names, value)
        return (nn.LogicallyPartitioned if is_logical else nn.Partitioned)(value, names)

    def resolve(self, name: str, names: Names) -> Names:
        """The mesh axes that the rules give `names`, which must split the experts."""
        axes = _through_rules(names)
        flax_sharding.check_split(name, names, axes, self.parallel)
        return axes

    def check(self, name: str, stored: Any) -> None:
        """A variable may have been annotated where the rules were not active."""
        if nn.get_logical_axis_rules():
            if isinstance(stored, nn.Partitioned):
                self.resolve(name, stored.names)
            elif self.logical_axes:
                self.resolve(name, self.names(name))


def _through_rules(names: Names) -> Names:
    """What `nn.logical_to_mesh_sharding` makes of a variable's annotation."""
    return tuple(nn.logical_to_mesh(jax.P(*names)))


def _logical_name(entry: Any) -> Any:
    """A name that the rules turn into these mesh axes, since Linen drops names that they lack."""
    for candidate in entry, *(name for name, _ in nn.get_logical_axis_rules()):
        if axes_of(_through_rules((candidate,))[0]) == axes_of(entry):
            return candidate
    (axis,) = axes_of(entry)  # Linen leaves a tuple of several axes as it is.
    raise ValueError(
        f"parallel splits the experts' weights over {axis!r}, but no logical axis rule leads to "
        f"that axis alone, so Linen would replicate them. Add the rule ({axis!r}, {axis!r}), or "
        "give the layer logical_axes."
    )


def _unboxed(stored: Any) -> Any:
    # On Explicit axes the box's constraint is an assertion, and `moe` reshards by itself.
    return stored.value if isinstance(stored, nn.Partitioned) else nn.unbox(stored)


class _VariablesFrom:
    """A static method that, called on a module, takes its defaults from the module."""

    def __get__(self, module: "MoE | None", owner: type) -> Callable[..., dict[str, Any]]:
        def variables_from(
            params: te.MoEParams, param_dtype: DTypeLike | None = None
        ) -> dict[str, Any]:
            """The variables for `apply` that hold `params`, such as `te_jax.hf.load_moe`'s.

            Called on a module, it also follows the module's `param_dtype`, `parallel` and
            `logical_axes`.
            """
            flax_variables.check_param_dtype(param_dtype)
            if param_dtype is None and module is not None:
                param_dtype = module.param_dtype
            layout = _Layout() if module is None else _Layout(module.parallel, module.logical_axes)
            leaves = flax_variables.given_values(params, param_dtype, layout.place)
            bias = leaves.pop(SELECTION_BIAS, None)
            # Stacked layers get no boxes, which would need the name that nn.scan gives their axis.
            if layout.logical_axes and getattr(params.router, "ndim", None) == 2:
                leaves = {name: layout.box(name, value) for name, value in leaves.items()}
            state = {} if bias is None else {_STATE: {SELECTION_BIAS: bias}}
            return {"params": leaves, **state}

        return variables_from


class MoE(nn.Module):
    """`te_jax.moe`. The selection bias is in the collection "router_state", the rest in "params".

    Attributes:
      config: The layer's shape and routing.
      parallel: Runs the layer over the current mesh, and annotates the experts' sharding.
      dtype: Of the computation and the result; by default the input's.
      param_dtype: Of the parameters that `init` and `variables_from` make; by default float32, and
        that of the given ones. The selection bias is always float32.
      selection_bias_rate: The step of each update of the selection bias.
      axis_name: The axes of an enclosing `pmap`, `shard_map` or `vmap` that hold replicas of the
        layer, whose counts an update of the bias sums. `()` says that there are none.
      kernel_init: Initialises every weight but the biases. It is called for one [in, out] matrix at
        a time, such as one expert's gate. By default the weights are as `te_jax.init_moe`'s.
      logical_axes: The names that Flax's logical axis rules have for "experts", "hidden" and
        "width". They annotate the variables in place of `parallel`'s mesh axes.
      lora_rank: If not 0, the routed experts get a LoRA of this rank, in the collection "lora".
      lora_alpha: As in `te_jax.init_lora`.
    """

    config: te.MoEConfig
    parallel: te.ExpertParallel | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike | None = None
    selection_bias_rate: float = flax_bias.DEFAULT_RATE
    axis_name: flax_bias.AxisName | None = None
    kernel_init: Initializer | None = None
    logical_axes: LogicalAxes | None = None
    lora_rank: int = 0
    lora_alpha: float = DEFAULT_ALPHA

    variables_from = _VariablesFrom()

    @staticmethod
    def params_from(variables: Mapping[str, Any]) -> te.MoEParams:
        """The inverse of `variables_from`: one layer's variables, out of their boxes."""
        if not isinstance(variables, Mapping) or "params" not in variables:
            found = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
            raise ValueError(f'variables must have the collection "params"; got {found}.')
        stored = {**variables["params"], **variables.get(_STATE, {})}
        return flax_variables.unflatten({name: _unboxed(value) for name, value in stored.items()})

    @nn.nowrap
    def lora_from(self, variables: Mapping[str, Any]) -> te.LoRA:
        """The LoRA among one layer's variables, as `te_jax.merge_lora` takes it."""
        if _LORA not in variables:
            raise ValueError(f'variables must have the collection "lora"; got {list(variables)}.')
        values = {name: _unboxed(value) for name, value in variables[_LORA].items()}
        return flax_lora.unflatten(values, self.lora_alpha)

    def __post_init__(self) -> None:
        flax_lora.check_settings(self.lora_rank, self.lora_alpha)
        self.axis_name = flax_bias.as_axis_names(self.axis_name)  # A list is not hashable.
        flax_variables.check_param_dtype(self.param_dtype)
        flax_variables.check_kernel_init(self.kernel_init)
        flax_sharding.check_logical_axes(self.logical_axes, self.parallel)
        if self.logical_axes is not None:
            self.logical_axes = FrozenDict(self.logical_axes)  # Nor is a dict.
        super().__post_init__()

    @nn.compact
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
        that of `expert_ids` if they are given. "router_state" must then be mutable.
        `totals` is this layer's part of a "params" collection of references.
        The other arguments are as in `te_jax.moe`.
        """
        layout = _Layout(self.parallel, self.logical_axes)
        initial_value = flax_variables.initial_values(
            lambda: self.make_rng("params"),
            self.config,
            self.param_dtype,
            self.kernel_init,
            layout.mesh_axes,
        )

        def value_of(collection: str, name: str, initial: Callable[[str], Any]) -> Any:
            def init() -> Any:
                return layout.box(name, layout.place(name, initial(name)))

            # Unlike self.param, this draws no key of its own, so two halves can share one.
            stored = self.variable(collection, name, init, unbox=False).value
            layout.check(name, stored)
            return _unboxed(stored)

        leaves = {}
        bias = None
        for name in flax_variables.variable_names(self.config):
            if name == SELECTION_BIAS:
                bias = self.variable(_STATE, name, jnp.zeros, self.config.num_experts, jnp.float32)
                leaves[name] = bias.value
            else:
                leaves[name] = value_of("params", name, initial_value)
        settings = self.config, self.lora_rank
        initial_lora = flax_lora.initial_values(lambda: self.make_rng("params"), *settings)
        lora = {n: value_of(_LORA, n, initial_lora) for n in flax_lora.variable_names(*settings)}
        params = flax_variables.unflatten(leaves)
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
            lora=flax_lora.unflatten(lora, self.lora_alpha) if lora else None,
        )
        if update_bias and bias is not None and not self.is_initializing():
            bias.value = flax_bias.updated_bias(
                bias.value, stats.counts, self.selection_bias_rate, self.axis_name
            )
        return y, stats
