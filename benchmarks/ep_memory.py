"""Bytes on the wire and compiled temporaries of an expert-parallel step, for 8 to 256 H100s.

Nothing runs, so it needs no GPU. The step is DeepSeek-V3's layer in bf16, forward and backward.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import te_jax as te
from benchmarks import tables, timing, virtual_h100

TOKENS = 4096
CONFIG = te.MoEConfig(
    num_experts=256, hidden_size=7168, expert_size=2048, router=te.RouterConfig(top_k=8)
)
MODES = {
    "Rounds": te.ExpertParallel(),
    "Drop": te.ExpertParallel(overflow="drop"),
    "Worst case": te.ExpertParallel(capacity_factor=None),
}


def temporaries(ranks: int, parallel: te.ExpertParallel) -> int:
    """The bytes that a rank needs beside the step's arguments and results."""
    mesh = jax.sharding.Mesh(virtual_h100.devices(ranks), ("ep",))

    def placed(array: jax.ShapeDtypeStruct, spec: P) -> jax.ShapeDtypeStruct:
        return array.update(sharding=jax.NamedSharding(mesh, spec))

    def step(x: jax.Array, params: te.MoEParams) -> tuple:
        y, pull_back = jax.vjp(lambda *a: te.moe(*a, CONFIG, parallel=parallel)[0], x, params)
        return y, pull_back(y)

    x = placed(jax.ShapeDtypeStruct((ranks * TOKENS, CONFIG.hidden_size), jnp.bfloat16), P("ep"))
    params = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), CONFIG, jnp.bfloat16))
    params = jax.tree.map(lambda a: placed(a, P("ep") if a.ndim == 3 else P()), params)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(step).lower(x, params).compile(timing.CUBLAS_ONLY)
    return compiled.memory_analysis().temp_size_in_bytes


def wire_rows(ranks: int) -> tuple[float, float]:
    """What a rank sends to the others in one exchange under uniform routing: ragged and padded."""
    experts, top_k = CONFIG.num_experts, CONFIG.router.top_k
    wanted = 1 - math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k)
    padded = min(1, MODES["Rounds"].capacity_factor * top_k / ranks)
    everything = (ranks - 1) * TOKENS
    return wanted * everything, padded * everything


def main() -> None:
    columns = [
        "Ranks",
        "Ragged, MiB (FP8)",
        "Padded, MiB (FP8)",
        *(f"{mode}, GiB" for mode in MODES),
    ]
    print(tables.head(*columns))
    bf16, fp8 = 2 * CONFIG.hidden_size / 2**20, (1 + 4 / 128) * CONFIG.hidden_size / 2**20
    for ranks in 8, 16, 32, 64, 128, 256:
        cells = [f"{rows * bf16:.0f} ({rows * fp8:.0f})" for rows in wire_rows(ranks)]
        cells += [f"{temporaries(ranks, mode) / 2**30:.1f}" for mode in MODES.values()]
        print(tables.row(ranks, *cells), flush=True)


if __name__ == "__main__":
    main()
