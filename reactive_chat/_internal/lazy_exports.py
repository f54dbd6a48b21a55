"""Exports that a package imports on first use, so that a program starts without the parts it does not use.

Python locks a submodule, and then imports its package. If that package imports the submodule in turn, two
threads can take the two locks in opposite orders. So none of our packages imports its own submodules eagerly.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from threading import get_ident

# These do import their submodules, so they are loaded before any thread can enter them through one.
# RxPY also cannot be imported once the interpreter has begun to exit.
import msgspec  # noqa: F401
import reactivex  # noqa: F401

from reactive_chat._internal import exit_hooks  # noqa: F401
from reactive_chat._internal.fork import importing_threads


def export_lazily(
    package_name: str, names_by_module: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. Module names are relative to the package.

    Every submodule is an attribute too. The package repeats these imports under `TYPE_CHECKING`, because
    Python 3.14 has no `lazy import` statement.
    """
    namespace = vars(sys.modules[package_name])
    modules_by_name = {name: module for module, names in names_by_module.items() for name in names}

    def get_attribute(name: str) -> object:
        if module := modules_by_name.get(name):
            value = namespace[name] = getattr(_load_module(f"{package_name}.{module}"), name)
            return value
        if name.isidentifier() and not name.startswith("__"):
            try:
                return _load_module(f"{package_name}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{package_name}.{name}":
                    raise
        raise AttributeError(f"module {package_name!r} has no attribute {name!r}")

    def list_attributes() -> list[str]:
        return sorted({*namespace, *modules_by_name, *(name.partition(".")[0] for name in names_by_module)})

    return get_attribute, list_attributes


def _load_module(name: str) -> object:
    importing_threads.append(thread_id := get_ident())
    try:
        return import_module(name)
    finally:
        importing_threads.remove(thread_id)
