"""Validation of arguments."""

from math import inf
from typing import Any

from reactive_chat.domain.errors import ConfigurationError


def check_type(name: str, value: object, types: Any, expected: str) -> None:
    """The message has only the type of `value`, which may be a secret or very large."""
    if not isinstance(value, types):
        raise ConfigurationError(f"{name} must be {expected}, got {type(value).__name__}")


def check_count(name: str, count: object, minimum: int, *, allow_none: bool = False) -> None:
    if not ((type(count) is int and count >= minimum) or (allow_none and count is None)):
        alternative = " or None" if allow_none else ""
        raise ConfigurationError(f"{name} must be an integer >= {minimum}{alternative}, got {count!r}")


def check_seconds(name: str, seconds: object) -> None:
    if not (isinstance(seconds, int | float) and 0 <= seconds < inf):
        raise ConfigurationError(f"{name} must be a finite number of seconds >= 0, got {seconds!r}")


def check_timeout(name: str, seconds: object) -> None:
    if not (seconds is None or (isinstance(seconds, int | float) and seconds > 0)):
        raise ConfigurationError(f"{name} must be a positive number of seconds or None, got {seconds!r}")
