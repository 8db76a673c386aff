"""The names of our values, for policies such as `jax.checkpoint_policies.save_only_these_names`."""

from typing import TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

T = TypeVar("T")

ROUTING_NAME = "te_jax_routing"
PREACTIVATION_NAME = "te_jax_preactivation"
RECEIVED_NAME = "te_jax_received"

# Pairs of our name and a further one. `compat` sets them, for policies written for another library.
Aliases = tuple[tuple[str, str], ...]
aliases = jax.make_user_context(())


def named(tree: T, name: str, further: Aliases) -> T:
    for each in name, *(theirs for ours, theirs in further if ours == name):
        tree = checkpoint_name(tree, each)
    return tree
