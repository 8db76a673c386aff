"""Humming's MXFP4 products, on the serving benchmark's own weights and routing.

Humming has no router, sort or sum, so only its two products are timed: a layer built on them takes
longer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import te_jax as te
from benchmarks.timing import Candidate


def _product(weights: te.QuantizedWeights, slots: int) -> Callable[..., Callable[[], Any]]:
    """A function of (rows, ids [T, k], how many slots share a row), which returns the call."""
    import torch
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    experts, k, n = weights.shape
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        num_experts=experts,
        weight_config={"quant_method": "mxfp4"},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        torch_dtype=torch.bfloat16,
    ).cuda()
    values, scales = map(torch.from_dlpack, jax.block_until_ready(weights.to_blocks()))
    layer.load_from_tensors({"weight": values, "weight_scale": scales})
    layer.transform()
    tuning = get_heuristics_config(layer.humming_config, shape_m=slots, gemm_type="indexed")

    def bind(rows: Any, ids: Any, sharing: int) -> Callable[[], Any]:
        *_, order, owners, count = generate_moe_tensors(
            ids, experts, "indexed", tuning["block_shape"][0]
        )
        return lambda: layer(
            rows,
            sorted_ids=order,
            expert_ids=owners,
            num_tokens_padded=count,
            top_k=sharing,
            compute_config={"gemm_type": "indexed"},
            tuning_config=tuning,
        )

    return bind


def products(
    batches: Sequence[jax.Array],
    routings: Sequence[tuple[np.ndarray, np.ndarray]],
    experts: te.ExpertParams,
) -> tuple[Candidate, list[np.ndarray]]:
    """A CUDA graph of every batch's two products, and the outputs of a layer made from them."""
    import torch

    bind_up, bind_down = (_product(w, routings[0][0].size) for w in (experts.wi, experts.wo))
    calls, outputs = [], []
    for x, routing in zip(batches, routings, strict=True):
        ids, weights = (torch.from_numpy(np.ascontiguousarray(a)).cuda() for a in routing)
        up = bind_up(torch.from_dlpack(x), ids, ids.shape[1])
        gate, linear = up().chunk(2, dim=-1)
        down = bind_down(torch.nn.functional.silu(gate) * linear, ids, 1)
        outputs.append((down().unflatten(0, ids.shape) * weights[..., None]).sum(1).cpu().numpy())
        calls += [up, down]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    # The graph reads the calls' tensors, so the candidate keeps them alive.
    return Candidate(
        lambda _: graph.replay(), (calls,), lambda _: torch.cuda.synchronize()
    ), outputs
