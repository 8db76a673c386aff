"""The implementations that the grouped GEMM benchmark compares."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import te_jax as te
from benchmarks.gemm_cases import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from benchmarks.gemm_data import Operands
from benchmarks.timing import Candidate
from te_jax._src.core.call import Call
from te_jax._src.gemm import quantized

Product = Callable[[str, Operands], Any]


@dataclasses.dataclass(frozen=True)
class JaxPeer:
    product: Product
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    grouped: bool = True

    def lower(self, products: Sequence[str], operands: Operands) -> jax.stages.Lowered:
        def run(operands: Operands) -> list[jax.Array]:
            return [self.product(name, operands) for name in products]

        with self.context():
            return jax.jit(run).lower(operands)


@dataclasses.dataclass(frozen=True)
class TorchPeer:
    product: Product
    grouped: bool = True

    def candidate(self, products: Sequence[str], operands: Operands) -> Candidate:
        import torch

        # JAX's default for float32.
        torch.set_float32_matmul_precision("high")
        x, w, dy, sizes = map(torch.from_dlpack, jax.block_until_ready(operands))
        tensors = Operands(x, w, dy, sizes.cumsum(0, dtype=torch.int32))
        return Candidate(
            lambda: [self.product(name, tensors) for name in products],
            wait=lambda _: torch.cuda.synchronize() if x.is_cuda else None,
        )


Peer = JaxPeer | TorchPeer


def _by_autodiff(grouped_dot: Callable[..., jax.Array]) -> Product:
    """The gradients as training gets them. JAX drops what the wanted one does not need."""

    def product(name: str, operands: Operands) -> jax.Array:
        x, w, dy, sizes = operands
        y, pullback = jax.vjp(lambda x, w: grouped_dot(x, w, sizes), x, w)
        dx, dw = pullback(dy)
        return {FORWARD: y, INPUT_GRAD: dx, WEIGHT_GRAD: dw}[name]

    return product


def _te_jax(name: str, operands: Operands) -> jax.Array:
    if not operands.quantized:
        return _by_autodiff(te.grouped_gemm)(name, operands)
    # The product alone: in a layer, quantising is part of the step before.
    x, w, dy, sizes = operands
    return quantized.product(x, w, sizes, call=Call.here("grouped_gemm"), out_dtype=dy.dtype)


def _dense(name: str, operands: Operands) -> Any:
    x, w, dy, _ = operands
    return x @ w if name == FORWARD else dy @ w.T if name == INPUT_GRAD else x.T @ dy


def _torch_grouped_mm(name: str, operands: Operands) -> Any:
    import torch

    x, w, dy, ends = operands
    factors = {FORWARD: (x, w), INPUT_GRAD: (dy, w.mT), WEIGHT_GRAD: (x.T, dy)}[name]
    return torch._grouped_mm(*factors, offs=ends)


def _pallas(name: str, operands: Operands) -> jax.Array:
    """JAX's own Hopper kernels, with 128x128x64 tiles where they divide the shape."""
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

    x, w, dy, sizes = operands
    k, n = w.shape[1:]
    width = k if name == INPUT_GRAD else n
    block_n = _first_divisor(width, (128, 192, 64))
    options = {
        "group_sizes": sizes,
        "block_n": block_n,
        "block_k": 64,
        "max_concurrent_steps": 4,
        "grid_block_n": _first_divisor(width // block_n, (8, 6, 5, 4, 3, 2, 1)),
    }
    if name == WEIGHT_GRAD:
        block_m = _first_divisor(k, (128, 64))
        return transposed_ragged_dot_mgpu.transposed_ragged_dot(x, dy, block_m=block_m, **options)
    options["block_m"] = 128 if block_n <= 128 and len(x) > 64 * len(w) else 64
    lhs = x if name == FORWARD else dy
    return ragged_dot_mgpu.ragged_dot(lhs, w, transpose_rhs=name == INPUT_GRAD, **options)


def _first_divisor(extent: int, choices: Sequence[int]) -> int:
    for choice in choices:
        if extent % choice == 0:
            return choice
    raise ValueError(f"no tile size divides {extent}")


def _forced(backend: str) -> JaxPeer:
    return JaxPeer(_te_jax, lambda: te.config.grouped_gemm_backend(backend))


def _ragged_dot(replaced: bool) -> JaxPeer:
    return JaxPeer(_by_autodiff(jax.lax.ragged_dot), lambda: te.config.replace_ragged_dot(replaced))


BASELINE = "dense"  # The column of the fastest of `baselines()`.

PEERS: dict[str, Peer] = {
    "te_jax": JaxPeer(_te_jax),
    **{f"te_jax:{name}": _forced(name) for name in ("v2", "v2_portable", "v1", "cpu", "reference")},
    "torch": TorchPeer(_torch_grouped_mm),
    "xla_dense": JaxPeer(_dense, grouped=False),
    "torch_dense": TorchPeer(_dense, grouped=False),
    "pallas": JaxPeer(_pallas),
    "ragged_dot": _ragged_dot(replaced=False),
    "te_jax:ragged_dot": _ragged_dot(replaced=True),
}


def takes_fp8(name: str) -> bool:
    return PEERS[name].product is _te_jax or not PEERS[name].grouped


def is_ours(name: str) -> bool:
    return name.startswith("te_jax")


def _torch_has_the_gpu() -> bool:
    if jax.default_backend() != "gpu" or not importlib.util.find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def baselines() -> list[str]:
    """The dense products, of which each cell takes the fastest. On a GPU both are cuBLAS."""
    return ["xla_dense", *(["torch_dense"] if _torch_has_the_gpu() else [])]


def default_peers() -> list[str]:
    """te_jax and its rivals on this machine."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        return ["te_jax", "ragged_dot"]
    torch = ["torch"] if _torch_has_the_gpu() else []
    return ["te_jax", *torch, *(["pallas"] if device.compute_capability == "9.0" else [])]


def as_jax(result: Any) -> jax.Array:
    return result if isinstance(result, jax.Array) else jnp.from_dlpack(result)
