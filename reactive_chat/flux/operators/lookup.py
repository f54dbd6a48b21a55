"""Finds our operators by name."""

from collections.abc import Callable
from typing import Any

from reactive_chat.flux.operators import combining, flattening, multicasting, windowing

_PACKAGE_BY_NAME = {
    name: package for package in (combining, flattening, multicasting, windowing) for name in package.__all__
}


def find_operator(name: str) -> Callable[..., Any] | None:
    """Return our operator of that name. If RxPY has one too, ours accepts the same arguments."""
    return getattr(_PACKAGE_BY_NAME[name], name) if name in _PACKAGE_BY_NAME else None
