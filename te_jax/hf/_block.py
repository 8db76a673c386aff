"""Finds the tensors of one layer's MoE block, and sees that none of them is left out."""

import collections
import itertools
import re
from collections.abc import Collection, Mapping

import numpy as np
from jax.typing import DTypeLike

from te_jax.hf._checkpoint import Checkpoint

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

# What torch.compile, DDP, FSDP and activation checkpointing put into names, at any depth.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# The language model's layers, whether it was saved bare, with a head or beside a vision model.
_NAME = re.compile(
    r"(?P<prefix>(?:model\.|language_model\.)*layers\.(?P<layer>\d+)\.(?P<block>[^.]+)\.)"
    r"(?P<tensor>.+)"
)
_MOST_NAMES_SHOWN = 5


class Block:
    """One MoE block's tensors, by their names within it, such as "gate.weight"."""

    def __init__(self, checkpoint: Checkpoint, layer: int, block_names: Collection[str]) -> None:
        self.source = checkpoint.source.name
        self._checkpoint = checkpoint
        self._layer = layer
        self._block_names = block_names
        self._used: set[str] = set()
        self._stored_names: dict[str, str] = {}
        for stored, match in _find_block(checkpoint, layer, block_names).items():
            if (other := self._stored_names.setdefault(match["tensor"], stored)) != stored:
                raise ValueError(f"{self.source} has one tensor twice, as {other} and {stored}")
            self._prefix = match["prefix"]
        self._tensors_and_modules = {
            start
            for name in self._stored_names
            for start in itertools.accumulate(name.split("."), "{}.{}".format)
        }

    def __contains__(self, name: str) -> bool:
        """Whether there is such a tensor, or such a module, as "experts.0" is."""
        return name in self._tensors_and_modules

    def full_name(self, name: str) -> str:
        return self._stored_names.get(name, self._prefix + name)

    def first_of(self, *names: str) -> str:
        for name in names:
            if name in self._stored_names:
                return name
        raise ValueError(f"{self.source} lacks the tensor {self._prefix}{' or '.join(names)}")

    def shape(self, name: str) -> tuple[int, ...]:
        return self._checkpoint.tensor(self.full_name(name)).shape

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: Mapping[str, DTypeLike]
    ) -> np.ndarray:
        """As `Checkpoint.read`."""
        self._used.add(self.full_name(name))
        return self._checkpoint.read(self.full_name(name), shape, dtypes)

    def skip(self, *names: str) -> None:
        """Lets these tensors stay unread, if they exist."""
        self._used.update(map(self.full_name, names))

    def check_all_used(self) -> None:
        """Without one of its tensors, the layer would not be the one that was saved."""
        # A shard may hold more than the index says.
        names = {*self._stored_names.values(), *self._checkpoint.opened_tensors()}
        unused = [name for name in sorted(names - self._used) if self._holds(name)]
        if unused:
            shown, rest = unused[:_MOST_NAMES_SHOWN], unused[_MOST_NAMES_SHOWN:]
            raise ValueError(
                f"{self.source} has {', '.join(shown)}{f' and {len(rest)} more' if rest else ''}, "
                "for which the layer that its config.json describes has no use"
            )

    def _holds(self, name: str) -> bool:
        match = _parse(name)
        if match is None:
            return False
        return int(match["layer"]) == self._layer and match["block"] in self._block_names


def _parse(name: str) -> re.Match[str] | None:
    return _NAME.fullmatch(".".join(part for part in name.split(".") if part not in _WRAPPERS))


def _find_block(
    checkpoint: Checkpoint, layer: int, block_names: Collection[str]
) -> dict[str, re.Match[str]]:
    """The stored names of the layer's MoE tensors, each with its parts."""
    layers: set[int] = set()
    moe_layers: set[int] = set()
    blocks: dict[int, dict[str, re.Match[str]]] = collections.defaultdict(dict)
    for name in checkpoint.files:
        if match := _parse(name):
            layers.add(index := int(match["layer"]))
            if match["block"] in block_names:
                blocks[index][name] = match
                if not match["tensor"].startswith(PROJECTIONS):
                    moe_layers.add(index)
    if layer in moe_layers:
        return blocks[layer]
    source = checkpoint.source.name
    if not layers:
        raise ValueError(
            f"No tensor of {source} has a name like model.layers.{layer}.*; "
            f"the first are {list(checkpoint.files)[:_MOST_NAMES_SHOWN]}"
        )
    if layer in blocks:
        problem = "is dense"
    else:
        problem = "has no MoE tensors" if layer in layers else "does not exist"
    raise ValueError(
        f"Layer {layer} of {source} {problem}; its MoE layers are {sorted(moe_layers)}"
    )
