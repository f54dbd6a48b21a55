"""The checks that every request body gets: its size, its nesting and its media."""

from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from reactive_chat._internal.extras import import_extra
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.media import Media, is_data_url
from reactive_chat.domain.messages import UserMessage
from reactive_chat.domain.parts import Text

type Body = bytes | str | Mapping[str, Any]

MAX_SIZE = 16 * 1024 * 1024
_MAX_DEPTH = 64
_MAX_VALUE_COUNT = 200_000
_MAX_ID_LENGTH = 256


def build_request_error(field: str, problem: str, status: int = 400) -> Exception:
    """Starlette and FastAPI send this exception as a response, with no handler."""
    error: Exception = import_extra("starlette.exceptions", "web").HTTPException(
        status, f"{field}: {problem}"
    )
    return error


def decode_body(body: Body, max_size: int) -> dict[str, Any]:
    try:
        if not isinstance(body, bytes):
            body = body.encode() if isinstance(body, str) else msgspec.json.encode(body)
        if len(body) > max_size:
            raise build_request_error("body", f"exceeds {max_size} bytes")
        data = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError, RecursionError, TypeError) as error:
        raise build_request_error("body", f"expected a JSON object: {error}") from None
    level, value_count = [data], 0
    for _ in range(_MAX_DEPTH):
        if (value_count := value_count + sum(map(len, level))) > _MAX_VALUE_COUNT:
            raise build_request_error("body", f"has more than {_MAX_VALUE_COUNT} values")
        values = (value for item in level for value in (item.values() if type(item) is dict else item))
        if not (level := [value for value in values if isinstance(value, (dict, list))]):  # type: ignore[misc]
            return data
    raise build_request_error("body", f"is nested more than {_MAX_DEPTH} levels deep")


def check_id(field: str, value: str) -> str:
    if len(value) > _MAX_ID_LENGTH or not value.isprintable():
        raise build_request_error(field, f"expected at most {_MAX_ID_LENGTH} printable characters")
    return value


def read_media(field: str, url: str, mime_type: str | None, hosts: Collection[str]) -> Media:
    """A model server fetches any other URL with its own network access and credentials."""
    allowed_hosts = [hosts] if isinstance(hosts, str) else hosts
    try:
        if is_data_url(url):
            return Media.of(url, mime_type)
        if url.isprintable() and url.startswith("https://") and urlsplit(url).netloc in allowed_hosts:
            return Media(mime_type or "application/octet-stream", url=url)
    except (ConfigurationError, ValueError) as error:
        raise build_request_error(field, str(error)) from None
    raise build_request_error(field, "expected a data: URL, or an https: URL on an allowed host")


def build_user_message(field: str, parts: list[str | Media], is_last: bool) -> UserMessage:
    """A client resends a refused message as history, which must not fail its later requests."""
    message = UserMessage([part for part in parts if isinstance(part, Media) or part.strip()])
    if is_last and not message.content:
        raise build_request_error(field, "expected text or a file")
    return UserMessage(message.text) if list(map(type, message.parts)) == [Text] else message
