"""Which kernels, stream and transport an exchange of tokens gets, and why."""

import dataclasses
import os
import re
from typing import Any

import jax

from te_jax._src.core import driver, versions
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, Target, local_gpu, select_native
from te_jax._src.core.options import Options
from te_jax._src.ep.layout import Layout

# XLA's ragged kernel writes into its peers' memory. On every JAX version it can reach this many,
# if they are in one process. More takes NCCL's peer memory, of which a trace can see nothing.
_MAX_RAGGED_RANKS = 8
_GPUS_IN_A_HOST = 8
# Over PCIe, a driver can offer peer access that the host then breaks. These kinds have NVLink.
_NVLINK_KINDS = re.compile(r"SXM|\bH[18]00( 80GB HBM3)?$|\bH200?$|\bG?B[23]00\b")
FALLBACK_FLAG = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"


@dataclasses.dataclass(frozen=True)
class Fabric:
    """Whether XLA's ragged kernel is sure to reach all ranks, and how we know."""

    is_shared: bool
    evidence: str

    @classmethod
    def of(cls, ranks: int, mesh_size: int) -> "Fabric":
        """A trace sees a mesh's size but not its devices, so this judges all that the job has."""
        gpus = _all_gpus()
        processes = len({gpu.process_index for gpu in gpus}) or jax.process_count()
        if processes > 1:
            return cls(False, f"the job has {processes} processes")
        if len(gpus) < mesh_size:
            fits = mesh_size <= _GPUS_IN_A_HOST
            verb, assumption = ("fits in", " with one process") if fits else ("is larger than", "")
            host = f"a host of {_GPUS_IN_A_HOST} GPUs{assumption}"
            return cls(fits, f"a mesh of {mesh_size} {verb} {host}")
        if ranks > _MAX_RAGGED_RANKS:
            return cls(False, f"there are more than {_MAX_RAGGED_RANKS} ranks")
        if not driver.all_gpus_are_peers():
            return cls(False, "the GPUs lack peer access")
        return cls(True, "one process has all the GPUs, with peer access")


def _all_gpus() -> list[Any]:
    return jax.devices("cuda") if local_gpu() else []


def select_planning(target: Target, call: Call) -> Choice:
    choice = select_native(target, call=call)
    if call.options.stream_annotation and choice.backend != "reference":
        return dataclasses.replace(choice, stream="collective")
    return choice


def select_exchange(target: Target, call: Call, layout: Layout) -> Choice:
    """The transport is the choice's `kernel`."""
    transport, why = _transport(target, call.options, layout.ranks, layout.mesh_size)
    choice = select_planning(target, call)
    remarks = [choice.reason] if choice.is_fallback else []
    remarks.append(f"the {transport} transport, because {why}")
    waits, refusal = False, None
    if transport == "padded":
        if waits := layout.pass_rows < layout.tokens:
            rows = layout.pass_rows
            remarks.append(f"its loop over passes of {rows} rows a rank waits for the host")
    elif target.platform == "cpu":
        refusal = "the option ep_transport is ragged, but XLA has no ragged_all_to_all on cpu"
    elif target.platform == "cuda" and layout.ranks > 1:
        fabric = Fabric.of(layout.ranks, layout.mesh_size)
        if not fabric.is_shared:
            waits, outcome = _ragged_fallback()
            unless = f"unless the ranks are at most {_MAX_RAGGED_RANKS} peers in one process"
            remarks.append(f"{fabric.evidence}, and {unless} XLA {outcome}")
    if target.platform == "cuda" and choice.stream == "collective":
        remarks.append("with nothing to overlap, XLA makes it synchronous on the compute stream")
    return dataclasses.replace(
        choice, reason="; ".join(remarks), kernel=transport, waits_for_host=waits, refusal=refusal
    )


def _transport(target: Target, options: Options, ranks: int, mesh_size: int) -> tuple[str, str]:
    if options.ep_transport != "auto":
        return options.ep_transport, "the option ep_transport says so"
    if target.platform != "cuda":
        return "padded", f"the platform is {target.platform}"
    if ranks == 1:
        return "padded", "there is one rank"
    fabric = Fabric.of(ranks, mesh_size)
    if not fabric.is_shared:
        return "padded", fabric.evidence
    for gpu in _all_gpus():
        if not _NVLINK_KINDS.search(gpu.device_kind):
            return "padded", f"the {gpu.device_kind} may lack NVLink"
    return "ragged", fabric.evidence


def _ragged_fallback() -> tuple[bool, str]:
    """Where its ragged kernel does not reach: whether XLA may wait for the host, and why."""
    if versions.RAGGED_FALLS_BACK_UNASKED:
        return True, "falls back to NCCL's send and receive, which waits for the host"
    if re.search(rf"{FALLBACK_FLAG}(=true|=1)?(\s|$)", os.environ.get("XLA_FLAGS", "")):
        return True, "needs NCCL's peer memory, or else falls back and waits for the host"
    return False, f"needs NCCL's peer memory, or else fails without {FALLBACK_FLAG}"
