"""The SQLite store remains usable after a fork, and after its file is replaced or deleted."""

import shutil
import subprocess
import sys

import pytest

from reactive_chat.stores import SQLiteStore

FORK_SCRIPT = """
import os, signal, sys, threading
from reactive_chat.stores import SQLiteStore

store, done = SQLiteStore(sys.argv[1]), threading.Event()

def write():
    while not done.wait(0.0001):
        store.add_turn("parent", "Hi")

writer = threading.Thread(target=write)
writer.start()
try:
    for _ in range(20):
        done.wait(0.005)
        if not (child := os.fork()):
            signal.alarm(20)
            store.add_turn("child", "Hi")
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
finally:
    done.set()
"""


@pytest.mark.slow
def test_a_child_forked_while_a_thread_writes_can_write(tmp_path):
    subprocess.run([sys.executable, "-c", FORK_SCRIPT, tmp_path / "a.db"], check=True, timeout=100)
    assert len(SQLiteStore(tmp_path / "a.db").messages("child")) == 20


def test_store_reconnects_when_the_file_is_replaced_or_deleted(tmp_path):
    store = SQLiteStore(tmp_path / "a.db")
    store.add_turn("old", "Hi")
    backup = shutil.copy(store.path, tmp_path / "backup.db")
    store.add_turn("new", "Hi")
    backup.replace(store.path)
    assert store.conversations() == ["old"]
    store.path.unlink()
    store.add_turn("fresh", "Hi")
    assert SQLiteStore(store.path).conversations() == ["fresh"]
