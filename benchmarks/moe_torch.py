"""What the layer is compared with in PyTorch, on the benchmark's own operands."""

import importlib.util
from typing import Any

import jax

from benchmarks.moe_cases import FORWARD, Case, Operands, dense
from benchmarks.timing import Candidate


def has(module: str) -> bool:
    """Whether `module` can be imported, beside a PyTorch that can use JAX's GPU."""
    if jax.default_backend() != "gpu" or not all(map(importlib.util.find_spec, ["torch", module])):
        return False
    return importlib.import_module("torch").cuda.is_available()


def batched_products(task: str, *operands: Any) -> Candidate:
    import torch

    tensors = jax.tree.map(torch.from_dlpack, jax.block_until_ready(operands))
    return Candidate(dense, (task, *tensors), wait=lambda _: torch.cuda.synchronize())


def sonic_moe(case: Case, task: str, operands: Operands) -> Candidate:
    """Replays a CUDA graph, which spares SonicMoE its host costs. A call returns y, then dx."""
    import torch
    from sonicmoe import moe_TC_softmax_topk_layer

    x, params, dy = jax.tree.map(torch.from_dlpack, jax.block_until_ready(operands))
    # It wants outputs before inputs, and the gate and up columns interleaved.
    wi = params.experts.wi.unflatten(2, (2, -1)).mT.flatten(2)
    inputs = [x, params.router.T, wi.mT, params.experts.wo.mT]
    inputs = [tensor.contiguous().detach().requires_grad_(task != FORWARD) for tensor in inputs]

    def run() -> list[Any]:
        x, router, wi, wo = inputs
        wi, wo = wi.permute(1, 2, 0), wo.permute(1, 2, 0)
        stream = torch.cuda.current_stream().cuda_stream
        y, *_ = moe_TC_softmax_topk_layer(
            x, router, wi, None, wo, None, case.top_k, stream, "swiglu", task == FORWARD
        )
        return [y] if task == FORWARD else [y.detach(), *torch.autograd.grad(y, inputs, dy)]

    # Compiling and tuning happen in the first call, which a graph cannot capture.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        results = run()

    def replay(*_: Any) -> list[Any]:
        graph.replay()
        return results

    # The graph reads these tensors, so the candidate keeps them alive.
    return Candidate(replay, (inputs, dy), wait=lambda _: torch.cuda.synchronize())
