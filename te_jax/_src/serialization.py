"""Teaches `jax.export` and `flax.serialization` our pytrees, as a side effect of its import.

The names given here, and those of the classes' fields, are in users' files. They must not change.
"""

import dataclasses
import functools
import importlib.abc
import json
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax

from te_jax._src.ep.api import Handle
from te_jax._src.ep.layout import Itinerary, Layout
from te_jax._src.experts.lora import LoRA
from te_jax._src.experts.params import ExpertParams
from te_jax._src.formats.quantized import QuantizedWeights
from te_jax._src.formats.transposed import Transposed
from te_jax._src.layer.params import MoEParams
from te_jax._src.layer.preparation import PreparedWeights
from te_jax._src.layer.stats import MoEStats, RoutingRecord
from te_jax._src.permute.plan import Plan
from te_jax._src.router.api import Routing

# The classes whose static fields, if they have any, are plain numbers or text.
_NAMES = {
    ExpertParams: "te_jax.ExpertParams",
    LoRA: "te_jax.LoRA",
    MoEParams: "te_jax.MoEParams",
    MoEStats: "te_jax.MoEStats",
    Plan: "te_jax.Plan",
    PreparedWeights: "te_jax.PreparedWeights",
    QuantizedWeights: "te_jax.QuantizedWeights",
    Routing: "te_jax.Routing",
    RoutingRecord: "te_jax.RoutingRecord",
    Transposed: "te_jax.Transposed",
}


def _register_with_export() -> None:
    for kind, name in _NAMES.items():
        jax.export.register_pytree_node_serialization(
            kind,
            serialized_name=name,
            serialize_auxdata=_to_json,
            deserialize_auxdata=_weights_from_json if kind is QuantizedWeights else _from_json,
        )
    jax.export.register_pytree_node_serialization(
        Handle,
        serialized_name="te_jax.ep.Handle",
        serialize_auxdata=lambda static: _to_json(dataclasses.asdict(*static)),
        deserialize_auxdata=lambda data: (Layout(**_from_json(data)),),
    )
    jax.export.register_namedtuple_serialization(Itinerary, serialized_name="te_jax.ep.Itinerary")


def _to_json(static: Any) -> bytes:
    return json.dumps(static, default=operator.index).encode()  # A size may be a NumPy integer.


def _from_json(data: bytes) -> Any:
    """The inverse of `_to_json`. Static values are hashable, so every list was a tuple."""

    def freeze(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: freeze(item) for key, item in value.items()}
        return tuple(map(freeze, value)) if isinstance(value, list) else value

    return freeze(json.loads(data))


def _weights_from_json(data: bytes) -> Any:
    """Programs from before the 4-bit formats name none."""
    return (*_from_json(data), "fp8")[:3]


def _register_with_flax(flax: ModuleType) -> None:
    """`flax` is the module `flax.serialization`."""
    for kind in _NAMES:
        flax.register_serialization_state(
            kind,
            functools.partial(_to_state_dict, flax),
            functools.partial(_from_state_dict, flax),
        )


def _to_state_dict(flax: ModuleType, tree: Any) -> dict[str, Any]:
    return {f.name: flax.to_state_dict(getattr(tree, f.name)) for f in dataclasses.fields(tree)}


def _from_state_dict(flax: ModuleType, target: Any, state: Any) -> Any:
    """Flax takes anything for a leaf or for None, so this checks that the structures agree."""

    def refuse(what: str, stored: Any, wanted: Any) -> ValueError:
        return ValueError(
            f"Cannot restore the {type(target).__name__} at {flax.current_path()}: "
            f"{what} is {stored} in the stored state, but {wanted} in the target."
        )

    if not isinstance(state, Mapping):
        raise refuse("it", _describe(state), _describe(target))
    fields = {field.name: field for field in dataclasses.fields(target)}
    if unknown := sorted(state.keys() - fields.keys()):
        raise refuse(unknown[0], "present", "absent")
    restored = {}
    for name, field in fields.items():
        wanted = getattr(target, name)
        if field.metadata.get("static"):
            if state.get(name, wanted) != wanted:
                raise refuse(name, state[name], wanted)
        elif _describe(stored := state.get(name)) != _describe(wanted):
            raise refuse(name, _describe(stored), _describe(wanted))
        else:
            restored[name] = flax.from_state_dict(wanted, stored, name)
    return dataclasses.replace(target, **restored)


def _describe(node: Any) -> str:
    if node is None:
        return "absent"
    return "an array" if jax.tree_util.all_leaves([node]) else "a tree of arrays"


class _AfterImport:
    """An entry of `sys.meta_path` that calls `callback(module)` when one module is imported."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = _Loader(spec.loader, self._callback)
                return spec
        return None


class _Loader(importlib.abc.Loader):
    """Stands in for a module's `loader` until the module runs, and then calls `callback`."""

    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


def _after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if sys.modules.get(name):
        callback(importlib.import_module(name))  # This waits if another thread is importing it.
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


_register_with_export()
# Flax is optional and slow to import, so we wait for the program to import it.
_after_import("flax.serialization", _register_with_flax)
