"""Exit hooks that run after those that a program registers once it has imported this package.

`atexit` runs hooks in reverse order of registration, so that of a module imported on use would run too early.
"""

import atexit
from collections.abc import Callable

exit_hooks: list[Callable[[], object]] = []


@atexit.register
def _run_exit_hooks() -> None:
    while exit_hooks:
        exit_hooks.pop()()
