"""The calls that te_jax compiled in this process, and on what."""

import collections
import os

from te_jax._src.core import choice
from te_jax._src.core.call import Call
from te_jax._src.explain import as_table

_NONE = (
    "te_jax served no call, so the program ran at its own speed. te_jax takes over only "
    "jax.lax.ragged_dot and TransformerEngine's MoE functions. In MaxText, set "
    "sparse_matmul=True megablox=False."
)


class Tally:
    """Listens from when it is made. It prints as a table."""

    def __init__(self) -> None:
        self._choices: dict[tuple[str, str], set[choice.Choice]] = collections.defaultdict(set)
        choice.listeners.append(self._add)

    def _add(self, chosen: choice.Choice, call: Call) -> None:
        source = os.sep.join(call.location.split(os.sep)[-2:])
        self._choices[call.op, source].add(chosen)

    def __str__(self) -> str:
        served, notes = [("op", "source", "backends")], []
        for (op, source), choices in self._choices.items():
            if backends := {_name(chosen) for chosen in choices if chosen.backend != "jax"}:
                served.append((op, source, ", ".join(sorted(backends))))
            for chosen in choices:
                if chosen.is_fallback or chosen.kernel == "portable":
                    verdict = "Not served" if chosen.backend == "jax" else "Slow"
                    notes.append(f"{verdict}: {op} at {source}: {chosen.reason}.")
        table = f"te_jax served these calls:\n{as_table(served)}" if served[1:] else _NONE
        return "\n".join([table, *sorted(set(notes))])


def _name(chosen: choice.Choice) -> str:
    return f"{chosen.backend} ({chosen.kernel})" if chosen.kernel else chosen.backend
