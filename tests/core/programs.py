"""Small programs that between them call every FFI target, and their exported copies.

After raising `native.REVISION`, or to add a program, export them with the oldest JAX, whose
artifacts every later one can read:

    ./bazelw run --config=py311 //tests/core:export_programs
"""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import te_jax as te
from te_jax._src.core import native

_ROOT = pathlib.Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", pathlib.Path(__file__).parents[2]))
FOLDER = _ROOT / "tests/core/exported"

TOKENS, EXPERTS, WIDTH = 24, 4, 128
SOFTMAX = te.RouterConfig(top_k=2)
SIGMOID = te.RouterConfig(top_k=2, score="sigmoid", scale=2.5, num_groups=2, top_groups=1)
SQRT_SOFTPLUS = te.RouterConfig(top_k=2, score="sqrtsoftplus")


def layer(x, router_weights, wi, wo, *, router=SOFTMAX, lora=None, **options):
    config = te.MoEConfig(
        num_experts=EXPERTS, hidden_size=WIDTH, expert_size=WIDTH, router=router, **options
    )
    params = te.MoEParams(router=router_weights, experts=te.ExpertParams(wi=wi, wo=wo))
    y, stats = te.moe(x, params, config, lora=lora)
    return y, stats.balance_loss, stats.z_loss


def separate_gate(x, router_weights, wi, wo):
    pair = tuple(jnp.split(wi, 2, axis=-1))
    options = {"separate_gate": True, "activation": te.SwiGLU(alpha=1.5, limit=0.5, up_bias=1)}
    return layer(x, router_weights, pair, wo, router=SQRT_SOFTPLUS, **options)


def few_tokens(x, router_weights, wi, wo):
    """Nothing here is differentiated, or it would take the general path."""
    x, router_weights, wi, wo = jax.lax.stop_gradient((x[:3], router_weights, wi, wo))
    weights, ids = jax.lax.top_k(x[:, :EXPERTS], 2)
    in_fp8 = te.ExpertParams(te.quantize(wi, gated=True), te.quantize(wo))
    return layer(x, router_weights, wi, wo), te.experts(x, ids, weights, in_fp8)


def four_bit(x, router_weights, wi, wo):
    wi, wo = jax.lax.stop_gradient((wi, wo))
    wi, wo = te.quantize(wi, format="mxfp4"), te.quantize(wo, format="int4")
    with te.config.batch_invariant(True):
        return layer(x, router_weights, wi, wo)


def with_lora(x, router_weights, wi, wo):
    lora = te.LoRA(wi[..., :4], wi[:, :4], wo[..., :4], wo[:, :4], alpha=2.0)
    return layer(x, router_weights, wi, wo, lora=lora)


def full_precision(x, w):
    return te.grouped_gemm(x, w, jnp.array([5, 0, 12, 7]), precision="highest")


def exchange(x, logits):
    mesh = jax.sharding.AbstractMesh((1,), ("ep",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def there_and_back(x, logits):
        weights, ids = jax.lax.top_k(logits, 2)
        rows, _, handle = te.ep.dispatch(x, ids, EXPERTS, axis_name="ep")
        return te.ep.combine(jnp.sin(rows), handle, weights)

    with te.config.stream_annotation(False):
        return there_and_back(x, logits)


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    function: Callable
    shapes: list[tuple[int, ...]]
    dtype: str

    @property
    def path(self):
        return FOLDER / f"{native.target(self.name)}.bin"

    def inputs(self):
        # RandomState's stream is the same in every NumPy.
        rng = np.random.RandomState(0)
        return [rng.normal(0, 0.2, shape).astype(jnp.dtype(self.dtype)) for shape in self.shapes]

    def step(self, *inputs):
        results, pull_back = jax.vjp(self.function, *inputs)
        return jax.tree.leaves((results, pull_back(results)))

    def export(self):
        with te.config.compute_capability("9.0"):
            return jax.export.export(
                jax.jit(self.step), platforms=["cpu", "cuda"], disabled_checks=te.export_checks()
            )(*self.inputs())

    def stored(self):
        return jax.export.deserialize(bytearray(self.path.read_bytes()))


_LAYER = [(TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, 2 * WIDTH), (EXPERTS, WIDTH, WIDTH)]
PROGRAMS = [
    Program("fused", layer, _LAYER, "bfloat16"),
    Program("unfused", functools.partial(layer, router=SIGMOID), _LAYER, "float32"),
    Program("separate_gate", separate_gate, _LAYER, "bfloat16"),
    Program("fp8", functools.partial(layer, quantization="fp8"), _LAYER, "bfloat16"),
    Program("few_tokens", few_tokens, _LAYER, "bfloat16"),
    Program("four_bit", four_bit, _LAYER, "bfloat16"),
    Program("lora", with_lora, _LAYER, "bfloat16"),
    Program("full_precision", full_precision, [(TOKENS, 8), (EXPERTS, 8, 16)], "float32"),
    Program("exchange", exchange, [(TOKENS, 8), (TOKENS, EXPERTS)], "float32"),
]


def main():
    # What a revision has exported is its record, so nothing is written twice.
    for program in PROGRAMS:
        if not program.path.exists():
            program.path.write_bytes(program.export().serialize())
    for path in set(FOLDER.iterdir()) - {program.path for program in PROGRAMS}:
        path.unlink()


if __name__ == "__main__":
    # Otherwise an artifact holds the paths of the machine that made it.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    main()
