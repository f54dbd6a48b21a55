"""Authorizes Vertex AI requests with an API key, or with Google's Application Default Credentials."""

import asyncio
import os
from concurrent.futures import Future
from threading import RLock, Thread
from typing import Any

from reactive_chat._internal.extras import import_extra
from reactive_chat.auth.credentials import ApiKey, KeyCredentials, MissingKeyError
from reactive_chat.domain.errors import (
    AuthenticationError,
    ChatConnectionError,
    ChatError,
    ConfigurationError,
)
from reactive_chat.providers.vertex import find_location, has_project, insert_project
from reactive_chat.providers.wire import Wire

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_QUOTA_HEADER = "x-goog-user-project"


class _DefaultCredentials:
    """Loads and refreshes the credentials on a thread, because google-auth performs blocking I/O."""

    def __init__(self) -> None:
        self.credentials: Any = None
        self.project: str | None = None
        self._lock = RLock()  # A `Lock` created before gevent's patch would deadlock two greenlets.
        self._refresh: tuple[Thread, Future[Exception | None]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Exclude credentials from pickling. The copy resolves them again."""
        return _DefaultCredentials, ()

    async def refresh_if_stale(self) -> None:
        """Obtain a fresh token. Concurrent callers, on any event loop, share one refresh and its failure."""
        if self.credentials is not None and self.credentials.token_state.name == "FRESH":
            return
        with self._lock:
            # The thread of a pending refresh does not survive a fork.
            if self._refresh is None or self._refresh[1].done() or not self._refresh[0].is_alive():
                future = Future[Exception | None]()
                future.set_running_or_notify_cancel()  # So that one caller cannot cancel it for the others.
                thread = Thread(target=lambda: future.set_result(self._refresh_token()), daemon=True)
                thread.start()
                self._refresh = thread, future
            pending = self._refresh[1]
        if error := await asyncio.wrap_future(pending):
            raise _convert_error(error)

    async def get_principal(self) -> object:
        if self.credentials is None or not self.credentials.token:
            await self.refresh_if_stale()
        names = "service_account_email", "refresh_token", "token"  # From the most stable to the least.
        principal = next(filter(None, (getattr(self.credentials, name, None) for name in names)))
        return principal, self.project, self.credentials.quota_project_id

    def _refresh_token(self) -> Exception | None:
        try:
            request = import_extra("google.auth.transport.requests", "google").Request()
            if self.credentials is None:
                credentials, self.project = import_extra("google.auth", "google").default([_SCOPE], request)
                self.credentials = credentials
            self.credentials.refresh(request)
        except Exception as error:
            return error
        return None


def _convert_error(error: Exception) -> ChatError:
    """Return a new error for each request, because a run stores its partial response in it."""
    hint = "No Google credentials: pass api_key, or set up Application Default Credentials."
    if isinstance(error, ImportError):
        return MissingKeyError(f"{hint} {error}")
    exceptions = import_extra("google.auth.exceptions", "google")
    # A second argument is the token endpoint's response, which may contain tokens.
    reason = error.args[0] if error.args else type(error).__name__
    if isinstance(error, exceptions.DefaultCredentialsError):
        return MissingKeyError(f"{hint} {reason}")
    message = f"Cannot refresh the Google credentials: {reason}"
    if isinstance(error, exceptions.TransportError):
        return ChatConnectionError(message)
    return AuthenticationError(message, retryable=getattr(error, "retryable", False))


class GoogleCredentials(KeyCredentials):
    """Uses the API key if there is one, and otherwise the default credentials and their project."""

    public_headers = frozenset({_QUOTA_HEADER})

    def __init__(self, wire: Wire, key: ApiKey | None) -> None:
        super().__init__(wire, key)
        self._vendor, base_url = wire.target.vendor, wire.target.base_url
        self._default = _DefaultCredentials()
        self._location = find_location(self._vendor, base_url, os.environ)
        if self._key and self._vendor.quirks.get("requires_project") and not has_project(base_url):
            raise self._build_project_error()

    def get_principal(self) -> object:
        return self._default.get_principal if self._key is None else super().get_principal()

    async def resolve_url(self, url: str) -> str:
        if self._key is not None or has_project(url):
            return url
        if self._default.credentials is None:
            await self._default.refresh_if_stale()
        if not self._default.project:
            raise self._build_project_error()
        return insert_project(url, self._default.project, self._location)

    async def headers(self, url: str, headers: dict[str, str], body: bytes) -> dict[str, str]:
        if self._key is not None:
            return await super().headers(url, headers, body)
        await self._default.refresh_if_stale()
        credentials = self._default.credentials
        quota = {_QUOTA_HEADER: credentials.quota_project_id} if credentials.quota_project_id else {}
        return {"authorization": f"Bearer {credentials.token}", **quota}

    def _build_project_error(self) -> ConfigurationError:
        variables = " or ".join(self._vendor.quirks["project_variables"])
        return ConfigurationError(f"No Google Cloud project: set {variables}")
