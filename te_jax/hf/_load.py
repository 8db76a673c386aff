"""`load_moe`: reads layers onto the default device, or each device's part onto a mesh."""

import dataclasses
import functools
import math
import mmap
import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub.utils import tqdm
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.core import checks
from te_jax._src.experts.params import parts_of
from te_jax._src.layer import splits
from te_jax._src.layer.parallel import check_parallel
from te_jax.hf import _leaves
from te_jax.hf._checkpoint import Checkpoint
from te_jax.hf._layout import Layout, Parameter
from te_jax.hf._leaves import Leaf
from te_jax.hf._sources import open_source

# Rounding these would choose other experts.
_NEVER_ROUNDED = ("router", "router_bias", "selection_bias")
QUIET_SECONDS = 2  # Progress is shown only after these.


def load_moe(
    source: str | os.PathLike[str],
    layer: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    separate_gate: bool = False,
    parallel: te.ExpertParallel | None = None,
    token: str | bool | None = None,
) -> tuple[te.MoEConfig, te.MoEParams]:
    """Loads MoE layers of a Hugging Face checkpoint, ready for `te_jax.moe`.

    Only those layers' tensors are read, and only the shards that hold them are downloaded.

    Args:
      source: A folder with config.json and safetensors files, or a repository id on the Hub.
      layer: The transformer layer, counted from 0. A sequence of them is stacked along a new
        first dimension, for `jax.lax.scan`.
      dtype: Of the parameters. By default they are as stored: FP8 ones become
        `QuantizedWeights`, bit for bit, and other quantised ones 16-bit. "stored" is the same, but
        keeps 4-bit ones as `QuantizedWeights` too. The router and its biases are widened to a dtype
        but never rounded, and the selection bias is at least float32.
      revision: The branch, tag or commit of a repository on the Hub. It is resolved once, so all
        of the layers come from one commit.
      separate_gate: Whether `wi` and `bi` are `(gate, up)` pairs, however they are stored.
      parallel: Splits the parameters over the mesh of `jax.set_mesh`, as `param_specs` says. Each
        process reads only its own devices' slices.
      token: For the Hub, as `huggingface_hub` takes it.

    Raises:
      OSError: A file is missing, or the Hub refuses it or cannot be reached.
      ValueError: The family is unknown, a layer is dense or absent, it has a tensor too many
        or too few, stacked layers differ, or a file is damaged.
      NotImplementedError: The weights are quantized in a format that te_jax does not read, or
        `separate_gate` would cut through FP8 blocks.
    """
    is_stacked = isinstance(layer, Iterable) and np.ndim(layer) > 0
    layers = [operator.index(each) for each in (layer if is_stacked else [layer])]  # type: ignore
    if not layers:
        raise ValueError("layer must name at least one layer; got an empty sequence")
    keeps_four_bits = isinstance(dtype, str) and dtype == "stored"
    dtype = None if keeps_four_bits else dtype
    if dtype is not None:
        checks.check_float_dtype("dtype", dtype)
    separate_gate = checks.as_bool("separate_gate", separate_gate)
    check_parallel(parallel)
    if parallel:
        splits.check_mesh(jax.sharding.get_abstract_mesh(), parallel)

    checkpoint = Checkpoint(open_source(source, revision, token))
    config_json = checkpoint.read_json("config.json")
    plans = {}
    for number in layers:
        layout = Layout(checkpoint, config_json, number, separate_gate)
        plans[number] = config, leaves = _plan(layout, dtype, keeps_four_bits)
        _check_alike(plans, layers[0], number)
        if parallel:
            for experts in filter(None, (leaves.experts, leaves.shared)):
                splits.check_sizes(experts, jax.sharding.get_abstract_mesh(), parallel)
    if is_stacked:
        leaves = jax.tree.map(_leaves.stack, *(plans[number][1] for number in layers))
    return config, _read(leaves, parallel, f"Loading {checkpoint.source.name}")


def load_expert_ids(
    source: str | os.PathLike[str],
    layer: int,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
) -> jax.Array:
    """The int32 table [vocabulary, k] of a layer that routes by hashing, as in DeepSeek-V4.

    Pass `expert_ids=table[token_ids]` to `te_jax.moe`. The arguments are as in `load_moe`.
    """
    checkpoint = Checkpoint(open_source(source, revision, token))
    layout = Layout(checkpoint, checkpoint.read_json("config.json"), operator.index(layer), False)
    if (tensor := layout.expert_ids) is None:
        raise ValueError(f"Layer {layer} of {checkpoint.source.name} does not route by hashing")
    dtype = np.int64 if tensor.dtype == "I64" else np.int32
    table = np.fromfile(tensor.path, dtype, math.prod(tensor.shape), offset=tensor.offset)
    table = table.reshape(tensor.shape)
    if fault := checks.find_bad_id("gate.tid2eid", layout.config.num_experts, table):
        raise ValueError(f"In layer {layer} of {checkpoint.source.name}, {fault}")
    return jnp.asarray(table.astype(np.int32))


def _plan(
    layout: Layout, dtype: DTypeLike | None, keeps_four_bits: bool
) -> tuple[te.MoEConfig, te.MoEParams]:
    """The layer's configuration, and a `Leaf` for each of its arrays."""

    def leaf(path: Any, parameter: Parameter) -> Any:
        if _leaves.stays_in_fp8(parameter) and dtype is None:
            return _leaves.as_fp8(parameter)
        if keeps_four_bits and _leaves.is_four_bit(parameter):
            return _leaves.as_four_bit(parameter)
        name, stored = path[0].name, _leaves.stored_dtype(parameter)
        stored = np.dtype(np.float32) if name == "selection_bias" else stored
        wanted = stored if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        is_kept = name in _NEVER_ROUNDED and wanted.itemsize <= stored.itemsize
        return _leaves.as_floats(parameter, stored if is_kept else wanted)

    leaves = jax.tree.map_with_path(leaf, layout.params)
    is_fp8 = getattr(parts_of(leaves.experts.wi)[0], "format", None) == "fp8"
    return dataclasses.replace(layout.config, quantization="fp8" if is_fp8 else None), leaves


def _check_alike(plans: dict[int, tuple[te.MoEConfig, Any]], one: int, other: int) -> None:
    configs, trees = zip(plans[one], plans[other], strict=True)
    first, second = map(vars, configs)
    differing = [name for name in first if first[name] != second[name]]
    types = [jax.tree.flatten(jax.tree.map(lambda leaf: str(leaf.dtype), tree)) for tree in trees]
    if differing or types[0] != types[1]:
        raise ValueError(
            f"Layers {one} and {other} cannot be stacked, since they differ in "
            + (", ".join(differing) or "how they are stored. dtype= makes them alike")
        )


def _read(leaves: te.MoEParams, parallel: te.ExpertParallel | None, title: str) -> te.MoEParams:
    flat, tree = jax.tree.flatten(leaves)
    shardings: list[Any] = [None] * len(flat)
    if parallel:
        specs = jax.tree.leaves(te.param_specs(leaves, parallel))
        shardings = [jax.NamedSharding(jax.sharding.get_mesh(), spec) for spec in specs]
    total = sum(map(_local_bytes, flat, shardings))
    with tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=QUIET_SECONDS) as progress:
        arrays = map(functools.partial(_to_devices, progress), flat, shardings)
        return jax.tree.unflatten(tree, arrays)


def _local_slices(leaf: Leaf, sharding: Any) -> dict[tuple[range, ...], list[Any]]:
    """The slices that this process holds, each with the devices that need it."""
    if sharding is None:
        return {tuple(map(range, leaf.shape)): [None]}
    slices: dict[tuple[range, ...], list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(leaf.shape).items():
        ranges = tuple(range(size)[part] for size, part in zip(leaf.shape, index, strict=True))
        slices.setdefault(ranges, []).append(device)
    return slices


def _local_bytes(leaf: Leaf, sharding: Any) -> int:
    sizes = (math.prod(map(len, ranges)) for ranges in _local_slices(leaf, sharding))
    return sum(sizes) * leaf.dtype.itemsize


def _to_devices(progress: Any, leaf: Leaf, sharding: Any) -> jax.Array:
    shards = []
    for ranges, devices in _local_slices(leaf, sharding).items():
        shape = tuple(map(len, ranges))
        # Fresh pages are zeros, and so aligned that a CPU device takes them without a copy.
        pages = mmap.mmap(-1, math.prod(shape) * leaf.dtype.itemsize, mmap.MAP_PRIVATE)
        host = np.frombuffer(pages, leaf.dtype).reshape(shape)
        step = 1 if leaf.ndim > 2 else len(host)  # An expert or a layer at a time.
        for start in range(0, len(host), step):
            leaf.fill(part := host[start : start + step], (ranges[0][start:][:step], *ranges[1:]))
            progress.update(part.nbytes)
        # Waiting lets the host's copy go before the next is made.
        shards += jax.block_until_ready([jax.device_put(host, device) for device in devices])
    if sharding is None:
        return shards[0]
    return jax.make_array_from_single_device_arrays(leaf.shape, sharding, shards)
