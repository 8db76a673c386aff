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

    `parse` takes a value or its text, and raises a ValueError that says what is allowed. The absl
    flag holds the process-wide value, so whatever saves and restores flags does so for the option.
    """

    def __init__(
        self,
        name: str,
        default: T,
        help: str,
        parse: Callable[[Any], T],
        variables: Sequence[str] = (),
    ) -> None:
        if name in OPTIONS:
            raise ValueError(f"There is already an option named {name!r}.")
        self.name = name
        self.help = help
        self._parse = parse
        self._when_on: Callable[[], None] = lambda: None
        self._from_environment = [
            self._checked(os.environ[variable], f"The environment variable {variable}")
            for variable in (f"TE_JAX_{name.upper()}", *variables)
            if variable in os.environ
        ]
        # The flag finds its option by name, and takes effect once it is `self._flag`.
        self._flag: Any = None
        OPTIONS[name] = self
        self._flag = _AbslFlag(name, default, help)
        self._flag.unparse()
        absl_flags.DEFINE_flag(self._flag)

    @property
    def value(self) -> T:
        return self._flag.value

    def when_on(self, prepare: Callable[[], None]) -> None:
        """Calls `prepare` whenever the option is about to be turned on, and now if it is on."""
        self._when_on = prepare
        self._prepare(self.value)

    def _prepare(self, value: T) -> None:
        if value:
            self._when_on()

    def _update(self, value: T) -> None:
        self._flag.parse(value)
        self._flag.using_default_value = False

    def _apply(self, value: T) -> None:
        """Acts on the value that the absl flag is about to take."""
        self._prepare(value)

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
    """A process-wide option. `update` cannot change what it or the command line has set."""

    def _update(self, value: T) -> None:
        if self._flag.present and value != self.value:
            raise RuntimeError(
                f"The flag {self.name} can be set only once, and is already {self.value!r}."
            )
        super()._update(value)


class State(Option[T]):
    """An option that is part of the jit cache key. `with state(value):` sets it for one thread."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._context = jax.make_user_context()
        super().__init__(*args, **kwargs)

    @property
    def value(self) -> T:
        return self._context.value

    def _apply(self, value: T) -> None:
        super()._apply(value)
        self._context.set_global(value)

    def __call__(self, value: T) -> AbstractContextManager[None]:
        value = self._checked(value)
        self._prepare(value)
        return self._context(value)


class _AbslFlag(absl_flags.Flag):
    """`--te_jax_<name>`. absl sets and restores a flag through `value`, which tells the option.

    Its attributes are plain data, since absl copies and replaces its `__dict__`.
    """

    def __init__(self, name: str, default: Any, help: str) -> None:
        self._option_name = name
        super().__init__(
            absl_flags.ArgumentParser(),
            absl_flags.ArgumentSerializer(),
            f"te_jax_{name}",
            default,
            help,
            boolean=isinstance(default, bool),
        )

    @property
    def _option(self) -> Option[Any]:
        return OPTIONS[self._option_name]

    @property
    def value(self) -> Any:
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        value = self._parse(value)
        if self is self._option._flag:  # A deep copy has a value of its own.
            self._option._apply(value)
        self._value = value

    def unparse(self) -> None:
        super().unparse()
        if self._option._from_environment:
            self.value = self._option._from_environment[0]
            self.using_default_value = False  # A variable outranks `set_default`.

    def _parse(self, argument: Any) -> Any:
        try:
            return self._option._checked(argument, f"The flag --{self.name}")
        except ValueError as error:
            raise absl_flags.IllegalFlagValueError(str(error)) from None


def update(name: str, value: Any) -> None:
    """Sets an option for the whole process. A State's context manager still takes precedence."""
    if name not in OPTIONS:
        raise ValueError(f"Unknown option {name!r}; the options are {', '.join(OPTIONS)}.")
    option = OPTIONS[name]
    option._update(option._checked(value))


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
