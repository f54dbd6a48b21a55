"""Fork hooks that run as if importing this package had registered them, though modules are imported on use.

A program's own hooks can therefore use the package. This module also works on platforms without `fork`.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident, local
from time import monotonic, sleep

_IMPORT_WAIT_SECONDS = 5.0

importing_threads: list[int] = []
"""The id of the thread for each import that a fork waits for."""
_hook_groups: list[dict[str, Callable[[], object]]] = []
_fork_state = local()


def register_fork_hooks(**hooks: Callable[[], object]) -> None:
    """Accepts the arguments of `os.register_at_fork`. If `before` has not run, the other two do not."""
    _hook_groups.append(hooks)


def _run_before_hooks() -> None:
    # A child process would wait forever for the lock of a module that another thread was importing.
    deadline = monotonic() + _IMPORT_WAIT_SECONDS
    while {*importing_threads} - {get_ident()} and monotonic() < deadline:
        sleep(0.001)
    _fork_state.started_groups = started_groups = []
    for hooks in reversed(_hook_groups):
        if "before" in hooks:
            hooks["before"]()
            started_groups.append(hooks)


def _run_after_hooks(name: str) -> None:
    started_groups = vars(_fork_state).pop("started_groups", [])
    with ExitStack() as stack:  # In order of registration, and also after one has raised.
        for hooks in reversed(_hook_groups):
            if name in hooks and ("before" not in hooks or hooks in started_groups):
                stack.callback(hooks[name])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_run_before_hooks,
        after_in_parent=lambda: _run_after_hooks("after_in_parent"),
        after_in_child=lambda: _run_after_hooks("after_in_child"),
    )
