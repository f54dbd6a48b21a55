"""The connections of one process to one PostgreSQL URL. Only this module imports psycopg."""

import os
import re
import selectors
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from sys import is_finalizing
from threading import Lock, Thread
from typing import Any
from weakref import WeakValueDictionary

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg_pool import ConnectionPool, PoolClosed

from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.domain.errors import ConfigurationError, StoreError
from reactive_chat.flux.runtime.thread_pool import thread_pool

_MAX_CONNECTIONS = 8
# The URL overrides these. They detect a server that has become unreachable without closing the connection.
_DEFAULT_PARAMETERS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 15_000,
    "fallback_application_name": "reactive_chat",
}
# Client-side binding allows several statements in one round trip, and leaves no state in the session.
_OPTIONS: dict[str, Any] = {
    "autocommit": True,
    "client_encoding": "UTF8",
    "cursor_factory": psycopg.ClientCursor,
    "prepare_threshold": None,
}
# libpq would take a part of such a password for the host, and name it in errors.
_UNESCAPED_PASSWORD = re.compile(r"\w+://[^/@]*[/@][^?]*@")


class _Pool(ConnectionPool):
    def __del__(self) -> None:
        """The inherited finalizer joins threads, which fails at exit and can deadlock in a forked child."""


class _ListeningConnection(psycopg.Connection[Any]):
    def __del__(self, *arguments: Any) -> None:
        """A forked child leaves it open on purpose, so the inherited warning does not apply."""


class SharedPool:
    """Opens a pool on first use, and replaces it when a connection is lost.

    A psycopg pool reconnects in the background, with backoff, and reports only a timeout. A new pool is
    opened after a direct connection has succeeded, so that a failure is prompt and has its cause.
    """

    def __init__(self, url: str) -> None:
        self._reset()
        self._conninfo = ""
        with suppress(psycopg.Error, UnicodeError):  # The message may quote the password.
            self._conninfo = make_conninfo("", **_DEFAULT_PARAMETERS | conninfo_to_dict(url))
        if not self._conninfo or _UNESCAPED_PASSWORD.match(url):
            raise ConfigurationError(
                "url must be a libpq connection string, such as postgresql://user:password@host/database,"
                " with special characters percent-encoded"
            )

    def _reset(self) -> None:
        self._lock = Lock()
        self._future: Future[_Pool] | None = None

    def __del__(self, is_finalizing: Callable[[], bool] = is_finalizing) -> None:
        if (future := self._future) and not is_finalizing():
            thread_pool.submit(lambda: future.result().close())

    @contextmanager
    def connect(self) -> Iterator[psycopg.Connection[Any]]:
        """Lend a connection. An open transaction is committed on exit, or rolled back after an exception."""
        with _translate_errors():
            future, connection = self._acquire_connection()
            try:
                with connection:
                    yield connection
            finally:
                self._release_connection(future, connection)

    def listen(self, channel: str, timeout: float) -> Generator[Collection[str]]:
        """Yield `()` once listening, and then the new payloads, waiting up to `timeout` seconds."""
        with _translate_errors():
            connection, pid = _ListeningConnection.connect(self._conninfo, **_OPTIONS), os.getpid()
            try:
                connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
                yield ()
                while True:
                    yield {notify.payload for notify in connection.notifies(timeout=timeout, stop_after=1)}
            finally:
                if pid == os.getpid():  # A forked child shares the socket with its parent.
                    connection.close()

    def _acquire_connection(self) -> tuple[Future[_Pool], psycopg.Connection[Any]]:
        while True:
            with self._lock:
                if not (future := self._future) or (future.done() and future.exception()):
                    # Not in the thread pool, all of whose workers may be waiting for the result.
                    future = Future()
                    Thread(target=_open_pool, args=(self._conninfo, future), daemon=True).start()
                    self._future = future
            with suppress(PoolClosed):  # Another thread has discarded the pool.
                connection = future.result().getconn()
                if not _has_input(connection):
                    return future, connection
                connection.close()
                self._release_connection(future, connection)

    def _release_connection(self, future: Future[_Pool], connection: psycopg.Connection[Any]) -> None:
        pool = future.result()
        if not connection.closed:
            pool.putconn(connection)
            return
        with self._lock:
            if self._future is future:
                self._future = None
        pool.close()


def _open_pool(conninfo: str, future: Future[_Pool]) -> None:
    try:
        psycopg.connect(conninfo, **_OPTIONS).close()
        pool = _Pool(
            conninfo, kwargs=_OPTIONS, min_size=1, max_size=_MAX_CONNECTIONS, num_workers=1, open=True
        )
        future.set_result(pool)
    except Exception as error:
        future.set_exception(error)


def _has_input(connection: psycopg.Connection[Any]) -> bool:
    """An idle connection has input when the server has closed it. This check needs no round trip."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        # The other parts of a server's message quote the statement, which contains the stored data.
        cause = error.diag.message_primary or error
        raise StoreError(f"PostgreSQL store operation failed: {cause}") from None


_pools = WeakValueDictionary[str, SharedPool]()


def get_pool(url: str) -> SharedPool:
    """Return the pool that all stores of `url` share, including their unpickled copies."""
    return _pools.setdefault(url, SharedPool(url))


def _reset_pools() -> None:
    """psycopg does not close a connection that is garbage-collected in a forked child."""
    for pool in _pools.values():
        pool._reset()


register_fork_hooks(after_in_child=_reset_pools)
