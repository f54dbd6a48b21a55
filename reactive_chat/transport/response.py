"""The interface of a streamed HTTP response, and the errors of its connection."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from reactive_chat.domain import errors

MAX_ERROR_BYTES = 256 * 1024
ERROR_BODY_SECONDS = 5.0


class StreamingResponse(ABC):
    def __init__(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.status = status
        self.headers = {_decode_name(name): value.decode("latin-1") for name, value in headers}

    def is_body_complete(self) -> bool:
        """Return True if the entire body is known to have been received."""
        return False

    @abstractmethod
    async def read(self) -> bytes:
        """Return the next bytes, or `b""` at the end of the body."""

    async def read_chunks(self, on_data: Callable[[bytes], bool]) -> bool:
        """Pass each read to `on_data` until it returns False. Return True if the body ended first."""
        while data := await self.read():
            if not on_data(data):
                return False
        return True

    async def read_remainder(self, timeout: float) -> bytes:
        """Read the rest of the body, stopping early at an error, at `timeout` or at `MAX_ERROR_BYTES`."""
        body = bytearray()
        with suppress(errors.ChatError, TimeoutError):
            async with asyncio.timeout(timeout):
                while len(body) < MAX_ERROR_BYTES and (data := await self.read()):
                    body += data
                    await asyncio.sleep(0)
        return bytes(body[:MAX_ERROR_BYTES])

    async def verify_checksum(self) -> None:  # noqa: B027
        """Raise a `ChatError` if the body has a checksum that does not confirm the bytes read so far."""

    @abstractmethod
    async def close(self) -> None:
        """Return the connection to the pool if the body has ended, and close it otherwise."""


@lru_cache(256)
def _decode_name(name: bytes) -> str:
    return name.decode("latin-1").lower()


def build_connection_error(url: str, error: Exception) -> errors.ChatError:
    message = f"The connection to {_get_host(url)} failed: {_describe_error(error)}"
    return errors.ChatConnectionError(message, retryable="CERTIFICATE_VERIFY_FAILED" not in message)


def build_connect_timeout_error(url: str) -> errors.ChatError:
    return errors.ChatTimeoutError(f"The connect timeout expired while connecting to {_get_host(url)}")


def build_truncation_error(error: Exception) -> errors.ChatError:
    return errors.TruncatedStreamError(f"The stream was truncated: {_describe_error(error)}")


def _get_host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _describe_error(error: Exception) -> str:
    """Format `error` on one line, without any credentials from a proxy URL."""
    return re.sub(r"//\S*@", "//", " ".join(str(error).split())) or type(error).__name__
