"""Finds the tensors of one layer's MoE block, and sees that none of them is left out."""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

from te_jax.hf._checkpoint import Checkpoint, Tensor, parse_name, unwrapped

# A dense layer has no tensor that starts with one of these.
_SIGNS_OF_MOE = ("experts.", "gate.", "input_linear.", "router.")
_MOST_NAMES_SHOWN = 5


class Modules(NamedTuple):
    """The modules of a transformer layer that make up its MoE block.

    Attributes:
      blocks: The names that the block itself has had.
      beside: Those that lie outside it, such as Granite's shared expert.
    """

    blocks: tuple[str, ...] = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer", "moe")
    beside: tuple[str, ...] = ()

    def name_within(self, match: re.Match[str]) -> str | None:
        if match["module"] in self.blocks:
            return match["rest"]
        return f"{match['module']}.{match['rest']}" if match["module"] in self.beside else None


class Block:
    """One MoE block's tensors, by their names within it, such as "gate.weight"."""

    def __init__(self, checkpoint: Checkpoint, layer: int, modules: Modules) -> None:
        self.source = checkpoint.source.name
        self._checkpoint = checkpoint
        self._layer = layer
        self._modules = modules
        self._used: set[str] = set()
        self._stored_names: dict[str, str] = {}
        for stored, name in _find_block(checkpoint, layer, modules).items():
            if (other := self._stored_names.setdefault(name, stored)) != stored:
                raise ValueError(f"{self.source} has one tensor twice, as {other} and {stored}")
            if name.startswith(_SIGNS_OF_MOE):
                self._prefix = unwrapped(stored).removesuffix(name)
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

    def peek(self, name: str) -> Tensor:
        return self._checkpoint.tensor(self.full_name(name))

    def take(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        """A tensor that the layer uses, which must have one of `dtypes` and one of `shapes`."""
        tensor, where = self.peek(name), f"{self.full_name(name)} in {self.source}"
        self._used.add(self.full_name(name))
        if tensor.dtype not in dtypes:
            raise NotImplementedError(
                f"{where} is stored as {tensor.dtype}, "
                f"and te_jax reads it only as {', '.join(dtypes)}"
            )
        if tensor.shape not in shapes:
            raise ValueError(
                f"{where} has shape {list(tensor.shape)}, but config.json implies {list(shapes[0])}"
            )
        return tensor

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
        match = parse_name(name)
        if match is None:
            return False
        return int(match["layer"]) == self._layer and bool(self._modules.name_within(match))


def _find_block(checkpoint: Checkpoint, layer: int, modules: Modules) -> dict[str, str]:
    """The stored names of the layer's MoE tensors, each with its name within the block."""
    layers = checkpoint.layers

    def block(index: int) -> dict[str, str]:
        names = {name: modules.name_within(m) for name, m in layers.get(index, {}).items()}
        return {stored: name for stored, name in names.items() if name}

    def is_moe(index: int) -> bool:
        return any(name.startswith(_SIGNS_OF_MOE) for name in block(index).values())

    if is_moe(layer):
        return block(layer)
    source = checkpoint.source.name
    if not layers:
        raise ValueError(
            f"No tensor of {source} has a name like model.layers.{layer}.*; "
            f"the first are {list(checkpoint.files)[:_MOST_NAMES_SHOWN]}"
        )
    if block(layer):
        problem = "is dense"
    else:
        problem = "has no MoE tensors" if layer in layers else "does not exist"
    raise ValueError(
        f"Layer {layer} of {source} {problem}; its MoE layers are {sorted(filter(is_moe, layers))}"
    )
