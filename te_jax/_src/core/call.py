"""Who called an operation, from where, and with which options."""

import dataclasses
import os
import re
import traceback
import warnings
from typing import TypeVar

from jax.extend import source_info_util

from te_jax._src.core import remat, versions
from te_jax._src.core.options import Options, log_fallbacks

T = TypeVar("T")

# Makes JAX skip the package's frames when it looks for the user's line.
_PACKAGE = __file__.removesuffix(os.path.join("_src", "core", "call.py"))
source_info_util.register_exclusion(_PACKAGE)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """One call of a public function. Every primitive is bound with it as the parameter `call`.

    Lowerings are cached by their parameters, so this is also what lets each call site have its own
    warning. None of it reaches the HLO.
    """

    op: str
    location: str  # "/path/to/file.py:12"
    options: Options
    is_backward: bool = False
    is_looped: bool = False  # Whether a vmap runs it once for each example.
    remarks: tuple[str, ...] = ()  # What `explain` adds to the reason.
    aliases: remat.Aliases = ()

    @classmethod
    def here(cls, op: str, source_info: source_info_util.SourceInfo | None = None) -> "Call":
        """The call of the public function `op` that is being traced, or that `source_info` made."""
        frame = source_info_util.summarize(source_info or source_info_util.current())
        match = re.match(r"(.*?:\d+)(:\d+)? \(", frame)
        location = match[1] if match else _outside_jit()
        return cls(op, location, Options.current(), aliases=remat.aliases.value)

    def backward(self) -> "Call":
        """The same call, for what its gradient binds."""
        return dataclasses.replace(self, is_backward=True)

    def in_loop(self) -> "Call":
        return dataclasses.replace(self, is_looped=True)

    def remarking(self, remarks: tuple[str, ...]) -> "Call":
        return dataclasses.replace(self, remarks=remarks)

    def named(self, tree: T, name: str) -> T:
        """`tree`, under one of the names that remat policies can save."""
        return remat.named(tree, name, self.aliases)

    @property
    def source(self) -> str:
        return os.path.basename(self.location)

    def __repr__(self) -> str:
        gradient = "the gradient of " if self.is_backward else ""
        return f"{gradient}{self.op} at {self.location}"


_warned: set[tuple[str, str]] = set()


def warn_once(call: Call, what: str, why: str) -> None:
    """Warns that a call does something slow, once for each call site."""
    if log_fallbacks.value and (call.location, what) not in _warned:
        _warned.add((call.location, what))
        warnings.warn(f"te_jax: {call} {what}: {why}.", RuntimeWarning, stacklevel=1)


def _outside_jit() -> str:
    """JAX's tracebacks stop at a `jit`, so in `jit(te_jax.moe)` they hold no line of the user's."""
    for frame, line in traceback.walk_stack(None):
        if versions.is_user_filename(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return "unknown"
