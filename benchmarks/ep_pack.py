"""How fast one rank plans, packs and unpacks an exchange, beside a plain copy.

Bytes are the least that the work needs: each token's row and each packed row, once.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import tables, timing
from te_jax._src.ep.ffi import Kernels
from te_jax._src.ep.layout import Layout

EXPERTS = 256


def measure(layout: Layout, hidden_size: int) -> list[str]:
    """One row of the table, for uniform routing of bf16 tokens."""
    kernels = Kernels("v2" if jax.default_backend() == "gpu" else "cpu", annotate=False)
    rng = np.random.default_rng(0)
    ids = rng.random((layout.tokens, EXPERTS)).argsort()[:, : layout.top_k].astype(np.int32)
    x = jax.random.normal(jax.random.key(0), (layout.tokens, hidden_size), jnp.bfloat16)

    @jax.jit
    def plan(ids: jax.Array) -> list[jax.Array]:
        loads = jnp.tile(kernels.count(ids, layout), (layout.ranks, 1, 1))
        return kernels.plan(ids, loads, jnp.int32(0), layout)

    pack = jax.jit(functools.partial(kernels.pack, rows=layout.send_rows))
    unpack = jax.jit(kernels.unpack)
    rows = plan(ids)[0]
    packed = pack(x, rows)
    copies = (np.asarray(rows) >= 0).sum(1, keepdims=True)
    np.testing.assert_array_equal(unpack(packed, rows), x * copies.astype(x.dtype))

    times = timing.measure(
        {
            "pack": timing.Candidate(pack, (x, rows)),
            "unpack": timing.Candidate(unpack, (packed, rows)),
            "copy": timing.Candidate(jax.jit(jnp.copy), (packed,)),
            "plan": timing.Candidate(plan, (jnp.asarray(ids),)),
        }
    )
    moved = (layout.tokens + copies.sum()) * x[0].nbytes
    sizes = {"pack": moved, "unpack": moved, "copy": 2 * packed.nbytes}
    return [
        str(layout.ranks),
        f"{copies.mean():.2f}",
        *(f"{size / times[name].seconds / 1e12:.3g}" for name, size in sizes.items()),
        f"{times['plan'].seconds * 1e6:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--hidden-size", type=int, default=7168)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64], choices=2 ** np.arange(9))
    args = parser.parse_args()

    print(timing.environment())
    columns = ["Ranks", "Rows a token", "Pack, TB/s", "Unpack, TB/s", "Copy, TB/s", "Plan, µs"]
    print(tables.head(*columns))
    for ranks in args.ranks:
        layout = Layout(
            axis_name="ep",
            ranks=ranks,
            experts_per_rank=EXPERTS // ranks,
            tokens=args.tokens,
            top_k=args.top_k,
            capacity=2 * args.tokens * args.top_k,
            drops=False,
        )
        print(tables.row(*measure(layout, args.hidden_size)), flush=True)


if __name__ == "__main__":
    main()
