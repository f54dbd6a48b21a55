"""API key resolution and authorization headers."""

import asyncio
import json
import os
from base64 import urlsafe_b64decode
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from inspect import isawaitable, iscoroutinefunction
from typing import ClassVar

from reactive_chat.domain.errors import AuthenticationError, ConfigurationError
from reactive_chat.providers.wire import Vendor, Wire, find_variable

type ApiKey = str | Callable[[], str | Awaitable[str]]

# The JWT claims that differ between the tokens of one principal. The last four are Microsoft Entra's.
_TOKEN_CLAIMS = frozenset(
    {"exp", "iat", "nbf", "jti", "nonce", "auth_time", "at_hash", "aio", "rh", "uti", "xms_ftd"}
)


class MissingKeyError(AuthenticationError, ConfigurationError):
    """No `api_key` was passed, and the environment provides no credentials."""


def read_environment_headers(vendor: Vendor) -> dict[str, str]:
    """Return the request headers that the environment sets for `vendor`, such as the organization."""
    pairs = [(header, os.environ.get(name, "")) for header, name in vendor.header_variables.items()]
    if vendor.custom_headers_variable:
        lines = os.environ.get(vendor.custom_headers_variable, "").split("\n")
        pairs += [line.partition(":")[::2] for line in lines]
    return {name.strip().lower(): value.strip() for name, value in pairs if value.strip()}


class KeyCredentials:
    """Authorizes requests with a static API key, or with a callable that returns one for each request."""

    public_headers: ClassVar[frozenset[str]] = frozenset()
    """The names in the result of `headers` whose values are not redacted from errors."""

    def __init__(self, wire: Wire, key: ApiKey | None) -> None:
        """Use `key`, or if it is None, the vendor's `key_variables` and then its `token_variables`."""
        vendor = wire.target.vendor
        self._key = find_variable(os.environ, vendor.key_variables) if key is None else key
        self._header = wire.key_header(is_token=callable(key))
        if self._key is None and (token := find_variable(os.environ, vendor.token_variables)):
            self._key, self._header = token, "authorization"
        if self._key is None and vendor.key_variables and not vendor.key_optional:
            variables = " or ".join((vendor.key_variables[0], *vendor.token_variables))
            raise MissingKeyError(
                f'No API key: set {variables}, or pass api_key ("" for no authentication)',
                provider=vendor.name,
            )

    @classmethod
    def environment(cls) -> Mapping[str, str]:
        """Return the variables from which `Wire.locate` resolves the base URL."""
        return os.environ

    def get_principal(self) -> object:
        """Return secret data that identifies the caller, or an async function that returns it."""
        return self._resolve_principal if callable(self._key) else self._key

    async def _resolve_principal(self) -> object:
        headers = await self.headers("", {}, b"")
        with suppress(ValueError, LookupError, TypeError):  # Only a JWT names its subject.
            _, payload, _ = headers[self._header].split(".")
            if (claims := json.loads(urlsafe_b64decode(payload + "==")))["sub"]:
                return sorted(item for item in claims.items() if item[0] not in _TOKEN_CLAIMS)
        return headers.get(self._header)

    async def resolve_url(self, url: str) -> str:
        """Return a request's `url`, completed with the parts that depend on the credentials."""
        return url

    async def headers(self, url: str, headers: dict[str, str], body: bytes) -> dict[str, str]:
        """Return the authorization headers for a request, which are empty if the key is empty."""
        key: object = self._key
        if callable(key):
            try:
                # A synchronous callable may block while it fetches a token.
                key = key() if iscoroutinefunction(key) else await asyncio.to_thread(key)
                key = await key if isawaitable(key) else key
            except Exception as error:
                raise AuthenticationError(f"The api_key function raised {type(error).__name__}") from error
        if not isinstance(key, str | None):
            raise ConfigurationError(f"api_key must be or return a str, got {type(key).__name__}")
        if not key or not (key := key.strip()):
            return {}
        return {self._header: f"Bearer {key}" if self._header == "authorization" else key}
