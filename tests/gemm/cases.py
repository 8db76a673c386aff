"""Grouped GEMM problems as data, and their float64 answers in NumPy."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

import te_jax as te
from tests.support import run_dirty

RESULTS = ("y", "dx", "dw", "db")


def each(**cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def uneven(rows, groups, seed=0):
    """Sizes as skewed as real routing's, of which about one in eight is zero."""
    rng = np.random.default_rng(seed)
    shares = rng.exponential(size=groups) * (rng.random(groups) > 1 / 8)
    return tuple(rng.multinomial(rows, shares / shares.sum()).tolist())


def row_ranges(sizes, m, count, offset=0):
    """The rows of each of `count` groups, by the contract, in Python's unbounded integers."""
    ends = [min(end, m) for end in itertools.accumulate(max(int(size), 0) for size in sizes)]
    ranges = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    return [ranges[g] if 0 <= g < len(ranges) else slice(0) for g in range(offset, offset + count)]


def answers(x, w, b, dy, sizes, offset=0, transpose_rhs=False):
    """The result and, for the cotangent `dy`, the gradients. Keyed by RESULTS."""
    x, w, dy = (np.asarray(array, np.float64) for array in (x, w, dy))
    w = w.swapaxes(1, 2) if transpose_rhs else w
    y, dx, dw, db = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape), np.zeros(w.shape[::2])
    for g, rows in enumerate(row_ranges(sizes, len(x), len(w), offset or 0)):
        y[rows] = x[rows] @ w[g] + (0 if b is None else np.asarray(b[g], np.float64))
        dx[rows] = dy[rows] @ w[g].T
        dw[g] = x[rows].T @ dy[rows]
        db[g] = dy[rows].sum(0)
    dw = dw.swapaxes(1, 2) if transpose_rhs else dw
    return dict(zip(RESULTS, (y, dx, dw, None if b is None else db), strict=True))


def value_and_grads(x, w, b, dy, sizes, offset=None, **options):
    """te_jax's counterpart of `answers`."""

    def product(x, w, b):
        return te.grouped_gemm(x, w, sizes, bias=b, group_offset=offset, **options)

    y, pullback = jax.vjp(product, x, w, b)
    return dict(zip(RESULTS, (y, *pullback(dy)), strict=True))


@functools.cache
def _jitted(**options):
    return jax.jit(functools.partial(value_and_grads, **options))


@dataclasses.dataclass(frozen=True)
class Case:
    m: int
    k: int
    n: int
    sizes: tuple
    dtype: str = "bfloat16"
    out_dtype: str | None = None
    bias: bool = False
    transpose_rhs: bool = False
    offset: int | None = None
    groups: int | None = None  # How many the weights hold, with `offset`.
    precision: str | None = None
    quantization: str | None = None
    sizes_dtype: str = "int32"

    def operands(self, *, integers=True):
        """(x, w, b, dy). Whatever the contract says is never used is NaN.

        Products and float32 sums of small integers are exact, even in TF32. So with `integers`,
        every backend must return the float64 answer rounded once, bit for bit.
        """
        rng = np.random.default_rng(0)

        def draw(dtype, *shape):
            values = rng.integers(-4, 5, shape, np.int8) if integers else rng.normal(size=shape)
            return values.astype(dtype)

        count, out_dtype = self.groups or len(self.sizes), self.out_dtype or self.dtype
        x, dy = draw(self.dtype, self.m, self.k), draw(out_dtype, self.m, self.n)
        w = draw(self.dtype, count, *((self.n, self.k) if self.transpose_rhs else (self.k, self.n)))
        b = draw(out_dtype, count, self.n)
        unused = np.ones(self.m, bool)
        for g, rows in enumerate(row_ranges(self.sizes, self.m, count, self.offset or 0)):
            unused[rows] = False
            if not unused[rows].size:
                w[g] = b[g] = np.nan
        x[unused] = dy[unused] = np.nan
        return x, w, b if self.bias else None, dy

    def run(self, *operands):
        """te_jax's results, computed into buffers that were full of NaN."""
        function = _jitted(
            transpose_rhs=self.transpose_rhs,
            precision=self.precision,
            quantization=self.quantization,
            preferred_element_type=self.out_dtype,
        )
        sizes = np.array(self.sizes, self.sizes_dtype)
        # With these sizes every local group has rows, and every row a group.
        covering, count = np.zeros_like(sizes), len(operands[1])
        covering[:count] = min(-(-self.m // max(count, 1)), np.iinfo(sizes.dtype).max)
        offset, zero = (None, None) if self.offset is None else np.int32([self.offset, 0])
        args, dirty_args = (*operands, sizes, offset), (*operands, covering, zero)
        return jax.device_get(run_dirty(function, *args, dirty_args=dirty_args))

    def answers(self, *operands):
        return answers(*operands, self.sizes, self.offset, self.transpose_rhs)


def check(case):
    """Checks the result and every gradient on the current backend, bit for bit."""
    operands = case.operands()
    actual = case.run(*operands)
    assert actual["y"].dtype == (case.out_dtype or case.dtype)
    assert_exact(actual, case.answers(*operands))


def assert_exact(actual, expected):
    """Each leaf must be `expected`'s, rounded to its dtype. A failure says where they differ."""
    faults = []

    def compare(path, actual, expected):
        actual = np.asarray(actual)
        assert actual.shape == expected.shape, path
        wrong = actual != expected.astype(actual.dtype)
        if wrong.any():
            where = np.argwhere(wrong)
            first = tuple(where[0])
            faults.append(
                f"{jax.tree_util.keystr(path)}{list(actual.shape)}: {len(where)} wrong, within "
                f"{where.min(0)}..{where.max(0)}; "
                f"at {where[0]}, {actual[first]} != {expected[first]}"
            )

    jax.tree.map_with_path(compare, actual, expected)
    assert not faults, "\n".join(faults)
