"""Who called an operation, from where, and with which options."""

import dataclasses
import os
import re

from jax.extend import source_info_util

from te_jax._src.base.options import Options

# Makes JAX skip the package's frames when it looks for the user's line.
_PACKAGE = __file__.removesuffix(os.path.join("_src", "base", "call.py"))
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

    @classmethod
    def here(cls, op: str, source_info: source_info_util.SourceInfo | None = None) -> "Call":
        """The call of the public function `op` that is being traced, or that `source_info` made."""
        frame = source_info_util.summarize(source_info or source_info_util.current())
        match = re.match(r"(.*?:\d+)(:\d+)? \(", frame)
        return cls(op, match[1] if match else "unknown", Options.current())

    def backward(self) -> "Call":
        """The same call, for what its gradient binds."""
        return dataclasses.replace(self, is_backward=True)

    @property
    def source(self) -> str:
        return os.path.basename(self.location)

    def __repr__(self) -> str:
        gradient = "the gradient of " if self.is_backward else ""
        return f"{gradient}{self.op} at {self.location}"
