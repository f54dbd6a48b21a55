"""The HTTP chat model, which serves every wire protocol."""

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec.structs import replace

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.auth.credentials import ApiKey, KeyCredentials, read_environment_headers
from reactive_chat.domain.errors import BadRequestError, ChatError, ConfigurationError, TruncatedStreamError
from reactive_chat.domain.frozen import merge_deep
from reactive_chat.domain.options import ChatOptions, Options
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import Generation
from reactive_chat.execution.body_reader import BodyReader
from reactive_chat.execution.exchange import Exchange
from reactive_chat.execution.response_parser import ResponseParser
from reactive_chat.models.request_model import RequestModel
from reactive_chat.providers.error_parsing import parse_error_body
from reactive_chat.providers.rate_limits import parse_rate_limit
from reactive_chat.providers.recovery import find_shared_workaround
from reactive_chat.providers.request_ids import find_header_request_id
from reactive_chat.providers.web_search import enable_web_search
from reactive_chat.providers.wire import Target, Vendor, Wire, omit_keys
from reactive_chat.transport.http import post
from reactive_chat.transport.httpx_client import READ_TIMEOUT_CODE, USER_AGENT, HttpClient, get_client_package
from reactive_chat.transport.response import ERROR_BODY_SECONDS, StreamingResponse
from reactive_chat.transport.urls import NormalizedUrl, normalize_url

_DRAIN_SECONDS = 0.1
_BETA_HEADER = "anthropic-beta"
_DEFAULT_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "identity",
    "user-agent": USER_AGENT,
}
# A shorter value is a placeholder, and redacting it would corrupt unrelated text.
_MIN_SECRET_LENGTH = 6
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_SECRET_NAME = compile_lazily("auth|key|token|secret|cookie|pass|sig|code|credential", re.IGNORECASE)


class HttpModel(RequestModel):
    def __init__(
        self,
        vendor: Vendor,
        name: str,
        base_url: str | None,
        api_key: ApiKey | None,
        http_client: HttpClient | None,
        retries: int,
        options: Options,
    ) -> None:
        if http_client is not None:
            get_client_package(http_client)  # Rejects any other type.
        wire, credentials = resolve_name(vendor.wire), resolve_name(vendor.credentials)
        url = _parse_base_url(vendor, wire.locate(vendor, name, base_url, credentials.environment()))
        self._base_url = url.text
        self._client = http_client
        self._basic_auth: dict[str, str] = {}
        if url.user_info:
            if api_key and vendor.key_header == "authorization":
                raise ConfigurationError("Pass either credentials in base_url or api_key, not both")
            token = b64encode(url.user_info.encode()).decode()
            self._basic_auth = {"authorization": f"Basic {token}"}
        # With another host, a vendor counts as another provider, so that provider state is not exchanged.
        is_default_host = vendor.base_url is None or url.host == normalize_url(vendor.base_url).host
        origin = vendor.name if is_default_host else f"{vendor.name}@{url.host}"
        self._wire: Wire = wire(Target(vendor, name, origin, self._base_url))
        self._credentials: KeyCredentials = credentials(self._wire, api_key)
        self._environment_headers = read_environment_headers(vendor)
        supported = self._wire.options.difference(vendor.unsupported) | {"extra_body", "extra_headers"}
        self.pause_reasons = self._wire.pause_reasons
        super().__init__(vendor.name, name, supported, retries, options)

    def __getstate__(self) -> dict[str, Any]:
        """Connections cannot be pickled, so a copy uses the default client."""
        return self.__dict__ | {"_client": None}

    def identity(self) -> object:
        return [super().identity(), self._base_url.partition("?")[0].rstrip("/")]

    def get_cache_scope(self) -> list[object]:
        from reactive_chat.execution.object_digest import digest_object

        client = self._client and digest_object(self._client)  # Its headers, query and `auth`.
        settings = self._base_url, self._basic_auth, self._environment_headers, client
        return [*super().get_cache_scope(), settings, self._credentials.get_principal()]

    def select_workaround(
        self, error: ChatError, prompt: Prompt, active: frozenset[str], *, can_move_schema: bool
    ) -> str | None:
        wire = self._wire.select(prompt, active)
        # From the most specific error patterns to the least specific.
        return (
            find_shared_workaround(wire, prompt, active, error)
            or super().select_workaround(error, prompt, active, can_move_schema=can_move_schema)
            or wire.workaround(error)
        )

    def build_continuation(self, prompt: Prompt, paused: Generation) -> Prompt | None:
        return self._wire.build_continuation(prompt, paused)

    def enforces(self, schema: Mapping[str, Any], *, with_tools: bool) -> bool:
        return "output_schema" in self.supported and self._wire.enforces(schema, with_tools=with_tools)

    def accepts_prefix(self, options: ChatOptions) -> bool:
        return self._wire.accepts_prefix(options)

    def perform(self, exchange: Exchange) -> None:
        exchange.sink.run_producer(self._perform(exchange))

    async def _perform(self, exchange: Exchange) -> None:
        out, prompt, deadlines = exchange.out, exchange.prompt, exchange.deadlines
        wire, credentials = self._wire.select(prompt, exchange.workarounds), self._credentials
        prompt = enable_web_search(wire, prompt) if prompt.options.web_search else prompt
        request = wire.encode(prompt, exchange.workarounds)
        body, options = request.body, prompt.options
        if options.extra_body:
            # Provider-side tools, such as web search, are appended to the caller's tools.
            body = merge_deep(body, options.extra_body, join_lists_of=("tools", "include", "anthropic_beta"))
        content = _encode_body(body)
        url = _join_url(wire.target.base_url, request.path)
        extra_headers = {name.lower(): value for name, value in (options.extra_headers or {}).items()}
        headers = {**_DEFAULT_HEADERS, **request.headers, **self._environment_headers, **extra_headers}
        if (betas := request.headers.get(_BETA_HEADER)) and betas != headers[_BETA_HEADER]:
            extra_headers[_BETA_HEADER] = f"{headers[_BETA_HEADER]},{betas}"  # A list, like `tools`.
        auth_headers, response = {}, None
        try:
            with deadlines:
                url = await credentials.resolve_url(url)
                auth_headers = await credentials.headers(url, headers, content) | self._basic_auth
                headers |= auth_headers | extra_headers
                _check_headers(headers)
                out.billable = True
                if exchange.sink.is_disposed:
                    return
                response = await post(url, headers, content, deadlines.timeouts.connect, self._client)
                if limits := parse_rate_limit(response.headers):
                    out.metadata = replace(out.metadata, rate_limit=limits)
                if request_id := find_header_request_id(response.headers):
                    out.metadata = out.metadata.with_provider_request_id(request_id)
                if not 200 <= response.status < 300:
                    out.billable = False
                    raise await _read_error_response(response)
                decoder = wire.decoder(out, body)
                parser = ResponseParser(type(wire).framer(), decoder, out, raw=bool(options.raw))
                # Free the request, which can be megabytes, since the response can stream for minutes.
                del request, body, content, headers, response.headers
                await BodyReader(parser, exchange).read(response)
            exchange.sink.detach_producer()
            exchange.finish()
            if out.ended and not response.is_body_complete():  # Drain it, so that the connection is reusable.
                await response.read_remainder(_DRAIN_SECONDS)
        except ChatError as error:
            exchange.flush()
            # After a timeout or truncation the provider may still bill. Other early errors are rejections.
            is_timeout = deadlines.expired is not None or error.code == READ_TIMEOUT_CODE
            out.billable &= is_timeout or isinstance(error, TruncatedStreamError)
            error.status = error.status or (response.status if response else None)
            error.provider_request_id = error.provider_request_id or out.metadata.provider_request_id
            fields = [*(self._environment_headers | extra_headers).items(), *parse_qsl(urlsplit(url).query)]
            secrets = [value for name, value in fields if _SECRET_NAME.search(name)]
            secrets += omit_keys(auth_headers, credentials.public_headers).values()
            _redact_credentials(error, secrets)
            # Drop the traceback and the parser, or a retained error would keep the body in memory.
            parser = None
            error.__context__ = None  # It may reference the request's headers.
            raise error.with_traceback(None)  # noqa: B904
        finally:
            if response is not None:
                await response.close()
        exchange.sink.on_completed()  # The consumer then wakes once for the last chunks and the completion.


async def _read_error_response(response: StreamingResponse) -> ChatError:
    if 300 <= response.status < 400:
        location = response.headers.get("location", "").partition("?")[0]
        return BadRequestError(f"Unexpected redirect to {location!r}. Check base_url", status=response.status)
    body = await response.read_remainder(ERROR_BODY_SECONDS)
    return parse_error_body(body, response.status, response.headers)


def _encode_body(body: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise ConfigurationError(f"Cannot encode the request body as JSON: {error}") from None


def _check_headers(headers: dict[str, str]) -> None:
    for name, value in headers.items():
        is_valid_name = name in _DEFAULT_HEADERS or _HEADER_NAME.fullmatch(name)
        if not (is_valid_name and value.isascii() and value.isprintable()):
            raise ConfigurationError(f"Header {name!r} contains a line break, non-ASCII or invalid character")


def _redact_credentials(error: ChatError, secrets: Iterable[str]) -> None:
    """Mask `secrets` in `error`, because servers echo API keys in their error messages."""
    tokens = {last for secret in secrets for last in secret.split()[-1:] if len(last) >= _MIN_SECRET_LENGTH}
    for token in sorted(tokens, key=len, reverse=True):
        # The message may have been truncated inside a secret.
        sizes = range(_MIN_SECRET_LENGTH, min(len(token), 200))
        prefixes = "|".join(re.escape(token[:size]) + "$" for size in sizes)
        error.args = (re.sub(f"{re.escape(token)}|{prefixes or '(?!)'}", "***", error.message),)
        error.code = error.code and error.code.replace(token, "***")


def _parse_base_url(vendor: Vendor, url: str | None) -> NormalizedUrl:
    if not url:
        hint = "".join(f", or set {name}" for name in vendor.url_variables[:1])
        raise ConfigurationError(f"Provider {vendor.name!r} has no default URL: pass base_url{hint}")
    with suppress(ValueError):
        parsed = normalize_url(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    raise ConfigurationError("base_url must be a URL that starts with http:// or https://")


@lru_cache(256)
def _join_url(base_url: str, path: str) -> str:
    (base, _, base_query), (path, _, query) = base_url.partition("?"), path.partition("?")
    query = "&".join(filter(None, (base_query, query)))
    return normalize_url(base.rstrip("/") + path + ("?" + query if query else "")).text
