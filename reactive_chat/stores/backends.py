"""Base classes that hold each backend's connection. Store methods are synchronous."""

import asyncio
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from reactive_chat._internal.redis_client import create_redis_client, translate_redis_errors
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.stores.sqlite_file import SQLiteFile


class Backend:
    is_blocking: ClassVar[bool] = True

    async def run_async[T](self, function: Callable[[], T]) -> T:
        """Call `function`, in the thread pool if this backend blocks."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(thread_pool, function) if self.is_blocking else function()


class InProcess(Backend):
    is_blocking = False

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same contents and its own lock."""
        return {name: value for name, value in self.__dict__.items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())


class SQLite(Backend):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._file = SQLiteFile(self.path)


class Redis(Backend):
    def __init__(self, url: str = "redis://localhost:6379", prefix: str = "reactive_chat") -> None:
        self.url, self.prefix = url, prefix
        self._redis = create_redis_client(url)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.prefix)

    def _execute(self, command: str, *arguments: object) -> Any:
        with translate_redis_errors():
            return self._redis.execute_command(command, *arguments)

    def _build_key(self, *parts: str) -> str:
        return ":".join((self.prefix, *parts))
