"""The grouped GEMM's two primitives. Each is bilinear and its transposes are these two again, which
gives every order and mode of derivative.

Their operands are `(lhs, rhs, sizes)`, then optionally an `offset` [1], then optionally an addend:
the product's bias [G,N], or the weight gradient's initial value [G,K,N].
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from te_jax._src.backends import groups, native_gemm, reference_gemm
from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.select import Problem, select_grouped_gemm
from te_jax._src.base.call import Call
from te_jax._src.base.checks import MAX_ROWS
from te_jax._src.primitives.partitioning import Split, Types
from te_jax._src.primitives.primitive import Primitive

# A bias acts as weights for a column of ones. Eight columns are the fewest that TMA can address.
_ONES = 8


def product(
    lhs: jax.Array,
    rhs: jax.Array,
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

    `lhs` and `rhs` have one dtype, and `out_dtype` is that or float32.
    """
    return product_p(
        *present(lhs, rhs, sizes, offset, bias),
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
        *present(lhs, rhs, sizes, offset, initial),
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


def present(*operands: Any) -> list[Any]:
    """The operands that are not None."""
    return [operand for operand in operands if operand is not None]


def offset_and_addend(extras: Sequence[Any]) -> tuple[Any, Any]:
    """The optional operands, told apart by rank. An absent one is None."""
    ranks = [getattr(x, "aval", x).ndim for x in extras]  # Arrays, types or symbolic tangents.
    offset = extras[0] if ranks[:1] == [1] else None
    return offset, extras[-1] if ranks and ranks[-1] > 1 else None


def _ones_for(rows: jax.Array) -> jax.Array:
    return jnp.ones((rows.shape[0], _ONES), rows.dtype)


# Types, selection and execution on one device.


def _product_results(lhs: Any, rhs: Any, *_: Any, transpose_rhs: bool, **params: Any) -> Types:
    n = rhs.shape[1 if transpose_rhs else 2]
    return [jax.ShapeDtypeStruct((lhs.shape[0], n), params["out_dtype"])]


def _weight_grad_results(lhs: Any, rhs: Any, *_: Any, num_groups: int, **params: Any) -> Types:
    return [jax.ShapeDtypeStruct((num_groups, lhs.shape[1], rhs.shape[1]), params["out_dtype"])]


def _select(target: Target, lhs: Any, rhs: Any, sizes: Any, *extras: Any, **params: Any) -> Choice:
    is_product = rhs.ndim == 3
    problem = Problem(
        m=lhs.shape[0],
        k=lhs.shape[1],
        n=rhs.shape[1 if params.get("transpose_rhs") else -1],
        groups=rhs.shape[0] if is_product else params["num_groups"],
        dtype=lhs.dtype,
        out_dtype=params["out_dtype"],
        full_precision=params["full_precision"],
        has_bias=is_product and offset_and_addend(extras)[1] is not None,
    )
    return select_grouped_gemm(problem, target, params["call"].options)


def _run_product(
    choice: Choice, results: Types, *operands: Any, transpose_rhs: bool, **params: Any
) -> list[jax.Array]:
    operands = (*operands[:3], *offset_and_addend(operands[3:]))
    if choice.backend == "reference":
        run = functools.partial(reference_gemm.product, out_dtype=results[0].dtype)
    else:
        run = functools.partial(native_gemm.product, choice, results[0], **_tuning(**params))
    return [run(*operands, transpose_rhs=transpose_rhs)]


def _run_weight_grad(
    choice: Choice, results: Types, *operands: Any, **params: Any
) -> list[jax.Array]:
    (result,) = results
    operands = (*operands[:3], *offset_and_addend(operands[3:]))
    if choice.backend == "reference":
        groups, dtype = result.shape[0], result.dtype
        return [reference_gemm.weight_grad(*operands, num_groups=groups, out_dtype=dtype)]
    return [native_gemm.weight_grad(choice, result, *operands, **_tuning(**params))]


def _tuning(*, call: Call, full_precision: bool, **_: Any) -> dict[str, Any]:
    return {"full_precision": full_precision, "sm_margin": call.options.sm_margin}


# Partitioning. Any dimension can be split. Where two want one mesh axis, groups stay split before
# rows (expert parallelism), and rows before N and K (FSDP).


def _split(*operands: Any, **params: Any) -> Split:
    offset, addend = offset_and_addend(operands[3:])
    is_product = operands[1].ndim == 3
    if is_product:
        rhs_dims, addend_dims, result_dims = "gnk" if params["transpose_rhs"] else "gkn", "gn", "mn"
    else:
        rhs_dims, addend_dims, result_dims = "mn", "gkn", "gkn"
    dims = ["mk", rhs_dims, "_"]
    dims += ["_"] * (offset is not None) + [addend_dims] * (addend is not None)
    to_shard = functools.partial(
        localize,
        rows=operands[0].shape[0],
        num_groups=operands[1].shape[0] if is_product else params["num_groups"],
    )
    return Split(f"{','.join(dims)}->{result_dims}", "gmnk", disjoint="g", localize=to_shard)


def localize(
    position: Mapping[str, jax.Array],
    results: Types,
    *operands: jax.Array,
    rows: int,
    num_groups: int,
) -> list[jax.Array]:
    """Turns the sizes, offset and addend of the whole problem into those of one shard."""
    lhs, rhs, sizes, *extras = operands
    offset, addend = offset_and_addend(extras)
    is_product = rhs.ndim == 3
    if "g" in position:
        local_groups = (rhs if is_product else results[0]).shape[0]
        offset = groups.first_group(offset, sizes, num_groups) + position["g"] * local_groups
    if "m" in position:
        bounds = groups.boundaries(sizes, rows) - position["m"] * lhs.shape[0]
        sizes = jnp.diff(jnp.clip(bounds, 0, lhs.shape[0]))
    summed = "k" if is_product else "m"
    if summed in position and addend is not None:
        addend = jnp.where(position[summed] == 0, addend, 0)
    return present(lhs, rhs, sizes, offset, addend)


product_p = Primitive(
    "te_grouped_gemm", results=_product_results, select=_select, run=_run_product, split=_split
)
weight_grad_p = Primitive(
    "te_grouped_weight_grad",
    results=_weight_grad_results,
    select=_select,
    run=_run_weight_grad,
    split=_split,
)


# Derivatives.


def _jvp(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[Any], list[Any]]:
    lhs, rhs, sizes, *extras = primals
    offset, _ = offset_and_addend(extras)
    _, addend_dot = offset_and_addend(tangents[3:])
    (out,) = primitive(*primals, **params)
    params["out_specs"] = (jax.typeof(out).sharding.spec,)

    def term(lhs: jax.Array, rhs: jax.Array, **changes: Any) -> jax.Array:
        return primitive(*present(lhs, rhs, sizes, offset), **params | changes)[0]

    terms = []
    if not isinstance(tangents[0], ad.Zero):
        terms.append(term(tangents[0], rhs))
    if not isinstance(tangents[1], ad.Zero):
        terms.append(term(lhs, tangents[1]))
    if addend_dot is not None and not isinstance(addend_dot, ad.Zero):
        if primitive is product_p:
            # Not jnp.pad: it is a jit, which XLA cannot compile inside a stream annotation.
            padding = [(0, 0, 0), (0, _ONES - 1, 0), (0, 0, 0)]
            weights = jax.lax.pad(addend_dot[:, None], np.zeros((), out.dtype), padding)
            addend_dot = term(_ones_for(out), weights, transpose_rhs=False)
        terms.append(addend_dot)
    if not terms:
        return [out], [ad.Zero(jax.typeof(out).to_tangent_aval())]
    return [out], [functools.reduce(jnp.add, terms)]


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    call: Call,
    full_precision: bool,
    **params: Any,
) -> list[Any]:
    lhs, rhs, sizes, *extras = operands
    offset, addend = offset_and_addend(extras)
    grads: list[Any] = [None] * len(operands)
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return grads
    common: dict[str, Any] = {"call": call.backward(), "full_precision": full_precision}

    def grad(function: Any, wrt: Any, a: jax.Array, b: jax.Array, **changes: Any) -> jax.Array:
        # A float32 cotangent is rounded to the 16-bit operands' dtype to stay on the fast kernel.
        dtype = cotangent.dtype if full_precision else wrt.aval.dtype
        spec = wrt.aval.sharding.spec
        a, b = a.astype(dtype), b.astype(dtype)
        result = function(a, b, sizes, offset, out_spec=spec, **common, **changes)
        return result.astype(wrt.aval.dtype)

    if "num_groups" in params:
        if ad.is_undefined_primal(lhs):
            grads[0] = grad(product, lhs, rhs, cotangent, transpose_rhs=True)
        elif ad.is_undefined_primal(rhs):
            grads[1] = grad(product, rhs, lhs, cotangent)
        if ad.is_undefined_primal(addend):
            grads[-1] = cotangent
        return grads

    transposed = params["transpose_rhs"]
    if ad.is_undefined_primal(lhs):
        grads[0] = grad(product, lhs, cotangent, rhs, transpose_rhs=not transposed)
    elif ad.is_undefined_primal(rhs):
        pair = (cotangent, lhs) if transposed else (lhs, cotangent)
        grads[1] = grad(weight_grad, rhs, *pair, num_groups=rhs.aval.shape[0])
    if ad.is_undefined_primal(addend):
        common |= {"num_groups": addend.aval.shape[0], "out_spec": addend.aval.sharding.spec}
        grads[-1] = bias_grad(cotangent, sizes, offset, **common)
    return grads


for _primitive in (product_p, weight_grad_p):
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _primitive)
    ad.primitive_transposes[_primitive] = _transpose


def _batch_product(
    axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
    """A batch of `lhs` alone is one product with longer groups, which reads the weights once."""
    lhs, rhs, sizes, *extras = operands
    if (
        dims[0] is None
        or any(dim is not None for dim in dims[1:])
        or jax.typeof(lhs).sharding.mesh.explicit_axes
        or any(map(jax.export.is_symbolic_dim, lhs.shape))
    ):
        return product_p.batch_sequentially(axis_data, operands, dims, **params)
    lhs = jnp.moveaxis(lhs, dims[0], 1)
    m, batch, k = lhs.shape
    if m * batch > MAX_ROWS:
        return product_p.batch_sequentially(
            axis_data, [lhs, *operands[1:]], [1, *dims[1:]], **params
        )
    sizes = jnp.clip(sizes, 0, m) * batch
    (out,) = product_p(lhs.reshape(m * batch, k), rhs, sizes, *extras, **params)
    return [out.reshape(m, batch, out.shape[1])], [1]


batching.fancy_primitive_batchers[product_p] = _batch_product
