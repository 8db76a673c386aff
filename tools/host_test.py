"""The build refuses a machine that it does not support, and names the cause."""

import importlib.util
import platform
import sys

import pytest

from tools import host


@pytest.fixture(autouse=True)
def supported_machine(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.28"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (platform, "system", lambda: "Darwin", "this is Darwin on x86_64"),
        (platform, "machine", lambda: "aarch64", "--config=aarch64"),
        (platform, "libc_ver", lambda: ("", ""), "is not glibc"),
        (platform, "libc_ver", lambda: ("glibc", "2.9"), "this glibc is 2.9"),
        (sys, "version_info", (3, 10, 0), "is Python"),
        (importlib.util, "find_spec", lambda name: None, "has no pip"),
    ],
)
def test_each_shortcoming_is_named(
    owner: object, name: str, value: object, cause: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    host.require_supported()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=cause):
        patch.setattr(owner, name, value)
        host.require_supported()
