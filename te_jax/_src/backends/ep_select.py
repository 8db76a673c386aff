"""Which kernels, stream and transport an exchange of tokens gets, and why."""

import dataclasses
import re
from typing import Any

import jax

from te_jax._src.backends import routing
from te_jax._src.backends.choice import Choice, Target, local_gpu
from te_jax._src.backends.ep_layout import Layout
from te_jax._src.base import versions
from te_jax._src.base.call import Call
from te_jax._src.base.options import Options

# XLA's ragged kernel writes into its peers' memory. It is known to crash above this many of them.
_MAX_RAGGED_RANKS = 32
_GPUS_IN_A_HOST = 8
# JAX does not tell whether two GPUs can address each other. These kinds come only with NVLink.
_NVLINK_KINDS = re.compile(r"SXM|\bH[18]00( 80GB HBM3)?$|\bH200?$|\bG?B[23]00\b")


@dataclasses.dataclass(frozen=True)
class Fabric:
    """Whether all GPUs of a mesh can address each other's memory, and how we know."""

    is_shared: bool
    evidence: str

    @classmethod
    def of(cls, mesh_size: int) -> "Fabric":
        """A trace sees a mesh's size but not its devices, so this judges all that the job has."""
        gpus = _all_gpus()
        if len(gpus) < mesh_size:
            fits = mesh_size <= _GPUS_IN_A_HOST
            verb = "fits in" if fits else "is larger than"
            return cls(fits, f"a mesh of {mesh_size} {verb} a host of {_GPUS_IN_A_HOST} GPUs")
        if (domains := len({gpu.slice_index for gpu in gpus})) > 1:
            return cls(False, f"the job spans {domains} NVLink domains")
        if not _NVLINK_KINDS.search(kind := gpus[0].device_kind):
            return cls(False, f"the {kind} may lack NVLink")
        return cls(True, "the job's GPUs share one NVLink domain")


def _all_gpus() -> list[Any]:
    return jax.devices("cuda") if local_gpu() else []


def select_planning(target: Target, call: Call) -> Choice:
    choice = routing.select(target, call=call)
    annotate = call.options.stream_annotation and versions.has_compute_on()
    if annotate and choice.backend != "reference":
        return dataclasses.replace(choice, stream="collective")
    return choice


def select_exchange(target: Target, call: Call, layout: Layout, mesh_size: int) -> Choice:
    """The transport is the choice's `kernel`."""
    transport, why = _transport(target, call.options, layout.ranks, mesh_size)
    choice = select_planning(target, call)
    reason = f"the {transport} transport, because {why}"
    in_passes = transport == "padded" and layout.pass_rows < layout.tokens
    if in_passes:
        reason += f"; its loop over passes of {layout.pass_rows} rows a rank waits for the host"
    if choice.is_fallback:
        reason = f"{choice.reason}; {reason}"
    refusal = None
    if transport == "ragged" and target.platform == "cpu":
        refusal = "the option ep_transport is ragged, but XLA has no ragged_all_to_all on cpu"
    return dataclasses.replace(
        choice, reason=reason, kernel=transport, waits_for_host=in_passes, refusal=refusal
    )


def _transport(target: Target, options: Options, ranks: int, mesh_size: int) -> tuple[str, str]:
    if options.ep_transport != "auto":
        return options.ep_transport, "the option ep_transport says so"
    if target.platform != "cuda":
        return "padded", f"the platform is {target.platform}"
    if ranks == 1:
        return "padded", "there is one rank"
    if ranks > _MAX_RAGGED_RANKS:
        return "padded", f"XLA's ragged kernel fails above {_MAX_RAGGED_RANKS} ranks"
    fabric = Fabric.of(mesh_size)
    return "ragged" if fabric.is_shared else "padded", fabric.evidence
