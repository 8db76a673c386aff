"""Pytrees that gained a field after users had stored some."""

import dataclasses
from typing import Any, TypeVar

import jax
from jax.tree_util import GetAttrKey

Class = TypeVar("Class", bound=type)


def register_with_optional_last(cls: Class) -> Class:
    """Registers a dataclass whose last field is no child while it is None.

    Orbax would miss even a child that is None in the checkpoints from before that field.
    """
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], tuple[()]]:
        present = names[:-1] if getattr(tree, names[-1]) is None else names
        return [(GetAttrKey(name), getattr(tree, name)) for name in present], ()

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, lambda _, parts: cls(*parts))
    return cls
