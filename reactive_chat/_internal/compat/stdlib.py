"""Private parts of the standard library. `tests/_internal/test_stdlib.py` checks each assumption."""

import threading
from collections.abc import Callable
from contextlib import suppress


def register_early_exit_hook(hook: Callable[[], object]) -> None:
    """Call `hook` before non-daemon threads are joined. Hooks run in reverse order of registration.

    `atexit` hooks run too late: by then `concurrent.futures` executors refuse work.
    """
    with suppress(RuntimeError):  # The interpreter is already exiting.
        threading._register_atexit(hook)  # type: ignore[attr-defined]
