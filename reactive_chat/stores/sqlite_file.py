"""One connection to a SQLite file, shared by threads under a lock and closed before a fork."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import RLock
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet

from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.domain.errors import StoreError

_TIMEOUT_SECONDS = 30.0
_RETRY_SECONDS = 0.001


class SQLiteFile:
    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._queue_lock = path, RLock(), RLock()
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        with _files_lock:
            _files.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return SQLiteFile, (self._path,)

    @contextmanager
    def transaction(
        self, mode: str = "IMMEDIATE", *, is_urgent: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """Open an atomic transaction that excludes other writers. A "DEFERRED" one must only read.

        If `is_urgent`, it does not wait for the transactions that other threads have queued.
        """
        with ExitStack() as locks:
            for lock in [self._lock] if is_urgent else [self._queue_lock, self._lock]:
                if not lock.acquire(timeout=_TIMEOUT_SECONDS):
                    raise StoreError(f"Cannot access the SQLite store {self._path}: database is locked")
                locks.callback(lock.release)
            try:
                with self._get_connection() as connection:  # Commits or rolls back on exit.
                    _begin_transaction(connection, mode)
                    yield connection
            except (sqlite3.Error, OSError) as error:
                self._close()
                raise StoreError(f"Cannot access the SQLite store {self._path}: {error}") from None

    def _get_connection(self) -> sqlite3.Connection:
        """Return the connection, reconnecting if the file was deleted or replaced."""
        if not self._path.exists():
            self._close()
            self._path.touch(0o600)
        inode = self._path.stat().st_ino
        if self._connection is None or inode != self._inode:
            self._close()
            self._inode = inode
            self._connection = sqlite3.connect(
                self._path, timeout=_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            # Deleted data must not remain in the file. For the same reason there is no write-ahead log.
            self._connection.execute("PRAGMA secure_delete = ON")
        return self._connection

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    __del__ = _close


def _begin_transaction(connection: sqlite3.Connection, mode: str) -> None:
    """SQLite's own retries back off to 100 ms, so a busy process can starve another one for seconds."""
    deadline = monotonic() + _TIMEOUT_SECONDS
    connection.execute("PRAGMA busy_timeout = 0")
    while True:
        try:
            connection.execute(f"BEGIN {mode}")
            connection.execute("PRAGMA schema_version").fetchall()  # A deferred transaction locks only now.
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                raise
            connection.rollback()
            sleep(_RETRY_SECONDS)
    connection.execute(f"PRAGMA busy_timeout = {_TIMEOUT_SECONDS * 1000:.0f}")  # A commit waits for readers.


_files = WeakSet[SQLiteFile]()
_files_lock = RLock()
_locked_files: list[SQLiteFile] = []


def _lock_and_close_files() -> None:
    """SQLite tracks its locks in memory, so a child forked during a transaction would deadlock."""
    _files_lock.acquire()
    for file in list(_files):
        file._queue_lock.acquire()
        file._lock.acquire()
        _locked_files.append(file)
        file._close()


def _unlock_files() -> None:
    while _locked_files:
        (file := _locked_files.pop())._lock.release()
        file._queue_lock.release()
    _files_lock.release()


register_fork_hooks(before=_lock_and_close_files, after_in_parent=_unlock_files, after_in_child=_unlock_files)
