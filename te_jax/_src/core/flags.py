"""Flag and State: options set by code, absl flags or environment variables."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, NoReturn, TypeVar

import jax
from absl import flags as absl_flags

T = TypeVar("T")

_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}

OPTIONS: dict[str, "Option[Any]"] = {}


class Option(Generic[T]):
    """What Flag and State share: a name, a parser, an absl flag and environment variables.

    `parse` takes a value or its text, and raises a ValueError that says what is allowed.
    """

    def __init__(
        self,
        name: str,
        default: T,
        help: str,
        parse: Callable[[Any], T],
        variables: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.help = help
        self._parse = parse
        from_environment = [
            self._checked(os.environ[variable], f"The environment variable {variable}")
            for variable in (f"TE_JAX_{name.upper()}", *variables)
            if variable in os.environ
        ]
        self._initial = from_environment[0] if from_environment else default
        absl_flags.DEFINE_flag(_AbslFlag(self))
        OPTIONS[name] = self

    @property
    def value(self) -> T:
        raise NotImplementedError

    def _set(self, value: T) -> None:
        raise NotImplementedError

    def _checked(self, value: Any, origin: str | None = None) -> T:
        try:
            return self._parse(value)
        except ValueError as error:
            origin = origin or f"The option {self.name}"
            raise ValueError(f"{origin} must be {error}; got {value!r}.") from None

    def __bool__(self) -> NoReturn:
        raise TypeError(f"An option has no truth value; use te_jax.config.{self.name}.value.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}={self.value!r})"


class Flag(Option[T]):
    """A process-wide option that is set at most once."""

    _update: T | None = None

    @property
    def value(self) -> T:
        return self._initial if self._update is None else self._update

    def _set(self, value: T) -> None:
        if self._update not in (None, value):
            raise RuntimeError(
                f"The flag {self.name} can be set only once, and is already {self._update!r}."
            )
        self._update = value


class State(Option[T]):
    """An option that is part of the jit cache key. `with state(value):` sets it for one thread."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._context = jax.make_user_context(self._initial)

    @property
    def value(self) -> T:
        return self._context.value

    def _set(self, value: T) -> None:
        self._context.set_global(value)

    def __call__(self, value: T) -> AbstractContextManager[None]:
        return self._context(self._checked(value))


class _AbslFlag(absl_flags.Flag):
    """`--te_jax_<name>`. Parsing it updates the option, so nothing depends on `absl.app.run`."""

    def __init__(self, option: Option[Any]) -> None:
        self._option = option
        super().__init__(
            absl_flags.ArgumentParser(),
            absl_flags.ArgumentSerializer(),
            f"te_jax_{option.name}",
            option._initial,
            option.help,
            boolean=isinstance(option._initial, bool),
        )

    def _parse(self, argument: Any) -> Any:
        try:
            return self._option._checked(argument, f"The flag --{self.name}")
        except ValueError as error:
            raise absl_flags.IllegalFlagValueError(str(error)) from None

    def parse(self, argument: Any) -> None:
        super().parse(argument)
        self._option._set(self.value)


def update(name: str, value: Any) -> None:
    """Sets an option for the whole process. A State's context manager still takes precedence."""
    if name not in OPTIONS:
        raise ValueError(f"Unknown option {name!r}; the options are {', '.join(OPTIONS)}.")
    option = OPTIONS[name]
    option._set(option._checked(value))


def _parse_bool(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in _BOOLEANS:
        raise ValueError("one of 1/0, true/false, yes/no, on/off")
    return _BOOLEANS[text]


def bool_flag(name: str, default: bool, help: str) -> Flag[bool]:
    """Declares a boolean Flag."""
    return Flag(name, default, help, _parse_bool)


def bool_state(name: str, default: bool, help: str, variables: Sequence[str] = ()) -> State[bool]:
    """Declares a boolean State. `variables` are read after `TE_JAX_<NAME>`."""
    return State(name, default, help, _parse_bool, variables)


def enum_state(name: str, choices: Sequence[str], help: str) -> State[str]:
    """Declares a State that is one of `choices`, by default the first."""

    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value

    return State(name, choices[0], f"{help} One of {', '.join(choices)}.", parse)


def int_state(name: str, default: int, help: str, *, maximum: int) -> State[int]:
    """Declares a State that is an integer from 0 to `maximum`."""

    def parse(value: Any) -> int:
        text = str(value).strip()
        if not text.isdecimal() or int(text) > maximum:
            raise ValueError(f"an integer from 0 to {maximum}")
        return int(text)

    return State(name, default, help, parse)
