"""A normal exit waits for pending work. Ctrl-C cancels it."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from reactive_chat._internal.compat.stdlib import register_early_exit_hook
from reactive_chat._internal.exit_hooks import exit_hooks
from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.flux.runtime.event_loops import close_all_scopes

_GRACE_SECONDS = 2.0

# For each piece of work: a function that cancels it, and one that tells whether it is still required.
pending_work: dict[object, tuple[Callable[[], None], Callable[[], bool]]] = {}


def _wait_for_pending_work(seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(is_required() for _, is_required in [*pending_work.values()]):
        time.sleep(0.005)


def _finish_pending_work() -> None:
    with suppress(KeyboardInterrupt):
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            _wait_for_pending_work()
    with suppress(KeyboardInterrupt):
        for cancel, _ in list(pending_work.values()):
            cancel()
        _wait_for_pending_work(_GRACE_SECONDS)
    pending_work.clear()


def _shut_down() -> None:
    _finish_pending_work()
    close_all_scopes()


# First while executors and other threads still work, then again for what those threads have started.
register_early_exit_hook(_finish_pending_work)
exit_hooks.append(_shut_down)
register_fork_hooks(after_in_child=pending_work.clear)
