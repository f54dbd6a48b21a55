"""The assumption that `_internal.compat.stdlib` makes about the interpreter's exit."""

import subprocess
import sys

PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
from reactive_chat._internal.compat.stdlib import register_early_exit_hook

pool = ThreadPoolExecutor()
register_early_exit_hook(lambda: print("second"))
register_early_exit_hook(lambda: print(pool.submit(str, "first").result()))
"""


def test_hooks_run_in_reverse_order_while_executors_accept_work():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["first", "second"], "")
