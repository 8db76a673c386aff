"""What each process saw of a transport."""

import dataclasses
from typing import Any

# Both sides round to bfloat16, at different points.
TOLERANCE = 2e-2


@dataclasses.dataclass
class Outcome:
    """One process's record, as far as its worker got.

    Attributes:
      steps: Those that it began.
      found: Its host, driver, devices and versions.
      choices: The mesh, the transport that `auto` takes and why, the option `ep_transport`, and
        the refusals of transports that the platform lacks.
      errors: For each step that was compared, its worst array and that one's relative error.
      speeds: For each exchange, the bytes that a rank sent to others and the seconds it took.
      ending: Why the last step did not finish, such as "hung for 300 s".
      was_stopped: Whether it was ended because another process had failed.
      log: The end of what an unfinished worker printed.
    """

    steps: list[str] = dataclasses.field(default_factory=list)
    found: dict[str, str] = dataclasses.field(default_factory=dict)
    choices: dict[str, Any] = dataclasses.field(default_factory=dict)
    errors: dict[str, tuple[str, float]] = dataclasses.field(default_factory=dict)
    speeds: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    ending: str | None = None
    was_stopped: bool = False
    log: str = ""

    @property
    def wrong_steps(self) -> list[str]:
        return [step for step, (_, error) in self.errors.items() if error > TOLERANCE]


@dataclasses.dataclass(frozen=True)
class Trial:
    """A transport with the outcome of each process, or else the reason not to try it."""

    transport: str
    outcomes: tuple[Outcome, ...] = ()
    refusal: str | None = None

    @property
    def is_wrong(self) -> bool:
        return any(outcome.wrong_steps for outcome in self.outcomes)

    @property
    def unfinished(self) -> list[tuple[int, Outcome]]:
        """Processes by how far they got. The one furthest behind may have held up the rest."""
        ended = [(i, o) for i, o in enumerate(self.outcomes) if o.ending and not o.was_stopped]
        return sorted(ended, key=lambda pair: len(pair[1].steps))

    @property
    def works(self) -> bool:
        return not (self.refusal or self.is_wrong or self.unfinished)
