"""The grouped GEMM's two primitives. Each is bilinear and its transposes are these two again, which
gives every order and mode of derivative.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from te_jax._src.core.call import Call
from te_jax._src.core.checks import MAX_ROWS
from te_jax._src.core.choice import Choice, Target
from te_jax._src.core.partitioning import Partitioning, Types
from te_jax._src.core.primitive import Primitive, sum_of
from te_jax._src.formats.four_bit import GROUP
from te_jax._src.formats.quantized import QuantizedWeights, is_four_bit, packed
from te_jax._src.gemm import ffi, groups, kernels, reference
from te_jax._src.gemm.kernels import Problem
from te_jax._src.gemm.widening import widened_product

# A bias acts as weights for a column of ones. Eight columns are the fewest that TMA can address.
_ONES = 8


class Operands(NamedTuple):
    lhs: Any  # [M,K]
    rhs: Any  # A product's [G,K,N] or [G,N,K]; a weight gradient's [M,N]
    sizes: Any  # [G], or all groups' with an offset
    offset: Any = None  # [1]
    addend: Any = None  # A product's bias [G,N]; a weight gradient's initial value [G,K,N]

    @property
    def is_product(self) -> bool:
        return self.rhs.ndim == 3


def product(
    lhs: jax.Array,
    rhs: Any,
    sizes: jax.Array,
    offset: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    call: Call,
    transpose_rhs: bool = False,
    out_dtype: DTypeLike | None = None,
    full_precision: bool = False,
    out_spec: PartitionSpec | None = None,
) -> jax.Array:
    """lhs [M,K], rhs [G,K,N] or [G,N,K], bias [G,N] of `out_dtype` -> [M,N].

    `lhs` and `rhs` have one dtype, and `out_dtype` is that or float32. `rhs` may also be in 4 bits,
    and is then widened to that dtype.
    """
    rhs = packed(rhs) if isinstance(rhs, QuantizedWeights) else rhs
    return product_p(
        Operands(lhs, rhs, sizes, offset, bias),
        call=call,
        transpose_rhs=transpose_rhs,
        out_dtype=np.dtype(out_dtype or lhs.dtype),
        full_precision=full_precision,
        out_specs=None if out_spec is None else (out_spec,),
    )[0]


def weight_grad(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None = None,
    initial: jax.Array | None = None,
    *,
    call: Call,
    num_groups: int,
    out_dtype: DTypeLike | None = None,
    full_precision: bool = False,
    out_spec: PartitionSpec | None = None,
) -> jax.Array:
    """lhs [M,K], rhs [M,N] -> [G,K,N], added in place to `initial`, whose dtype it then takes."""
    return weight_grad_p(
        Operands(lhs, rhs, sizes, offset, initial),
        call=call,
        num_groups=num_groups,
        out_dtype=np.dtype(out_dtype or lhs.dtype) if initial is None else initial.dtype,
        full_precision=full_precision,
        out_specs=None if out_spec is None else (out_spec,),
    )[0]


def bias_grad(
    cotangent: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None = None,
    *,
    out_spec: PartitionSpec | None = None,
    **params: Any,
) -> jax.Array:
    """[M,N] -> [G,N]: the sum of each group's rows. `params` are `weight_grad`'s."""
    if out_spec is not None:
        g, n = out_spec.partitions
        params["out_spec"] = out_spec.update(partitions=(g, None, n))
    return weight_grad(_ones_for(cotangent), cotangent, sizes, offset, **params)[:, 0]


def _ones_for(rows: jax.Array) -> jax.Array:
    return jnp.ones((rows.shape[0], _ONES), rows.dtype)


# Types, selection and execution on one device.


def _problem(
    operands: Operands, *, out_dtype: np.dtype, full_precision: bool, **params: Any
) -> Problem:
    lhs, rhs = operands.lhs, operands.rhs
    return Problem(
        m=lhs.shape[0],
        k=lhs.shape[1],
        n=rhs.shape[1 if params.get("transpose_rhs") else -1],
        groups=rhs.shape[0] if operands.is_product else params["num_groups"],
        dtype=lhs.dtype,
        out_dtype=out_dtype,
        four_bit=is_four_bit(rhs),
        is_weight_grad=not operands.is_product,
        full_precision=full_precision,
        has_bias=operands.is_product and operands.addend is not None,
    )


def _results(operands: Operands, **params: Any) -> Types:
    p = _problem(operands, **params)
    shape = (p.m, p.n) if operands.is_product else (p.groups, p.k, p.n)
    return [jax.ShapeDtypeStruct(shape, p.out_dtype)]


def _select(target: Target, operands: Operands, *, call: Call, **params: Any) -> Choice:
    return kernels.select(_problem(operands, **params), target, call.options)


def run_product(
    choice: Choice,
    results: Types,
    operands: Operands,
    *,
    call: Call,
    transpose_rhs: bool,
    **params: Any,
) -> list[jax.Array]:
    (result,), kernel = results, kernels.kernel_of(choice)
    if is_four_bit(operands.rhs) and not kernel.four_bit:
        params |= {"call": call, "transpose_rhs": transpose_rhs}

        def multiply(*plain: Any) -> jax.Array:
            return run_product(choice, results, Operands(*plain), **params)[0]

        return [widened_product(multiply, result, *operands)]
    if kernel.backend == "reference":
        return [reference.product(*operands, transpose_rhs=transpose_rhs, out_dtype=result.dtype)]
    attributes = kernel.attributes(_problem(operands, **params), call.options)
    attributes = {**attributes, "transpose_rhs": transpose_rhs}
    if kernel.four_bit:
        return [ffi.four_bit_product(attributes, result, *operands)]
    row_by_row = kernel.backend == "cpu" and call.options.batch_invariant
    return [ffi.product(kernel, attributes, result, *operands, row_by_row=row_by_row)]


def _run_weight_grad(
    choice: Choice, results: Types, operands: Operands, *, call: Call, **params: Any
) -> list[jax.Array]:
    (result,), kernel = results, kernels.kernel_of(choice)
    if kernel.backend == "reference":
        return [reference.weight_grad(*operands, num_groups=len(result), out_dtype=result.dtype)]
    attributes = kernel.attributes(_problem(operands, **params), call.options)
    return [ffi.weight_grad(kernel, attributes, result, *operands)]


# Partitioning. Any dimension can be split. Where two want one mesh axis, groups stay split before
# rows (expert parallelism), and rows before N and K (FSDP).


def _partition(operands: Operands, **params: Any) -> Partitioning:
    if operands.is_product:
        rhs, addend, result = "gnk" if params["transpose_rhs"] else "gkn", "gn", "mn"
    else:
        rhs, addend, result = "mn", "gkn", "gkn"
    problem = _problem(operands, **params)
    to_shard = functools.partial(localize, rows=problem.m, num_groups=problem.groups)
    if problem.four_bit:
        scales = "gNk" if params["transpose_rhs"] else "gKn"
        rhs = f"{scales}_,{scales}"
    dims = {"lhs": "mk", "rhs": rhs, "addend": addend}
    options: dict[str, Any] = {"disjoint": "g", "block": GROUP, "localize": to_shard}
    return Partitioning.of(operands, dims, result, "gmnk", **options)


def localize(
    position: Mapping[str, jax.Array],
    results: Types,
    operands: Operands,
    *,
    rows: int,
    num_groups: int,
) -> Operands:
    """Turns the sizes, offset and addend of the whole problem into those of one shard."""
    lhs, rhs, sizes, offset, addend = operands
    if "g" in position:
        local_groups = (rhs if operands.is_product else results[0]).shape[0]
        offset = groups.first_group(offset, sizes, num_groups) + position["g"] * local_groups
    if "m" in position:
        bounds = groups.boundaries(sizes, rows) - position["m"] * lhs.shape[0]
        sizes = jnp.diff(jnp.clip(bounds, 0, lhs.shape[0]))
    summed = "k" if operands.is_product else "m"
    if summed in position and addend is not None:
        addend = jnp.where(position[summed] == 0, addend, 0)
    return Operands(lhs, rhs, sizes, offset, addend)


# Derivatives.


def _jvp(operands: Operands, tangents: Operands, **params: Any) -> tuple[Any, Any]:
    primitive = product_p if operands.is_product else weight_grad_p
    (out,) = primitive(operands, **params)
    params["out_specs"] = (jax.typeof(out).sharding.spec,)

    def term(lhs: jax.Array, rhs: jax.Array, **changes: Any) -> jax.Array:
        return primitive(operands._replace(lhs=lhs, rhs=rhs, addend=None), **params | changes)[0]

    terms = []
    if tangents.lhs is not None:
        terms.append(term(tangents.lhs, operands.rhs))
    if jax.tree.leaves(tangents.rhs):
        terms.append(term(operands.lhs, tangents.rhs))
    if tangents.addend is not None and operands.is_product:
        # Not jnp.pad: it is a jit, which XLA cannot compile inside a stream annotation.
        padding = [(0, 0, 0), (0, _ONES - 1, 0), (0, 0, 0)]
        matrices = jax.lax.pad(tangents.addend[:, None], np.zeros((), out.dtype), padding)
        terms.append(term(_ones_for(out), matrices, transpose_rhs=False))
    elif tangents.addend is not None:
        terms.append(tangents.addend)
    return [out], [sum_of(terms)]


def _transpose(
    cotangents: Sequence[jax.Array],
    operands: Operands,
    *,
    call: Call,
    full_precision: bool,
    transpose_rhs: bool | None = None,
    **_: Any,
) -> dict[str, jax.Array]:
    """`transpose_rhs` is None for the weight gradient."""
    (cotangent,), (lhs, rhs, sizes, offset, addend) = cotangents, operands
    common: dict[str, Any] = {"call": call, "full_precision": full_precision}

    def gradient(function: Any, wrt: Any, a: jax.Array, b: Any, **changes: Any) -> jax.Array:
        # A float32 cotangent is rounded to bfloat16 operands' dtype, to stay on the fast kernel.
        # float16 lacks the range: it would lose small cotangents, and overflow on large ones.
        keeps_cotangent = full_precision or wrt.aval.dtype == jnp.float16
        dtype = cotangent.dtype if keeps_cotangent else wrt.aval.dtype
        a, b = a.astype(dtype), b if is_four_bit(b) else b.astype(dtype)
        spec = wrt.aval.sharding.spec
        result = function(a, b, sizes, offset, out_spec=spec, **common, **changes)
        return result.astype(wrt.aval.dtype)

    gradients = {}
    if transpose_rhs is None:
        if ad.is_undefined_primal(lhs):
            gradients["lhs"] = gradient(product, lhs, rhs, cotangent, transpose_rhs=True)
        elif ad.is_undefined_primal(rhs):
            gradients["rhs"] = gradient(product, rhs, lhs, cotangent)
        if ad.is_undefined_primal(addend):
            gradients["addend"] = cotangent
        return gradients

    if ad.is_undefined_primal(lhs):
        gradients["lhs"] = gradient(product, lhs, cotangent, rhs, transpose_rhs=not transpose_rhs)
    elif ad.is_undefined_primal(rhs):
        pair = (cotangent, lhs) if transpose_rhs else (lhs, cotangent)
        gradients["rhs"] = gradient(weight_grad, rhs, *pair, num_groups=rhs.aval.shape[0])
    if ad.is_undefined_primal(addend):
        common |= {"num_groups": addend.aval.shape[0], "out_spec": addend.aval.sharding.spec}
        gradients["addend"] = bias_grad(cotangent, sizes, offset, **common)
    return gradients


def _batch_product(axis_data: Any, operands: Operands, dims: Operands, **params: Any) -> Any:
    """A batch of `lhs` alone is one product with longer groups, which reads the weights once."""
    lhs = operands.lhs
    if (
        jax.tree.leaves(dims._replace(lhs=None))
        or jax.typeof(lhs).sharding.mesh.explicit_axes
        or any(map(jax.export.is_symbolic_dim, lhs.shape))
    ):
        return None
    lhs = jnp.moveaxis(lhs, dims.lhs, 1)
    m, batch, k = lhs.shape
    if m * batch > MAX_ROWS:
        return None
    sizes = jnp.clip(operands.sizes, 0, m) * batch
    (out,) = product_p(operands._replace(lhs=lhs.reshape(m * batch, k), sizes=sizes), **params)
    return [out.reshape(m, batch, out.shape[1])], [1]


_RULES: dict[str, Any] = {
    "results": _results,
    "select": _select,
    "partition": _partition,
    "jvp": _jvp,
    "transpose": _transpose,
}
product_p = Primitive("te_grouped_gemm", run=run_product, batch=_batch_product, **_RULES)
weight_grad_p = Primitive("te_grouped_weight_grad", run=_run_weight_grad, **_RULES)
