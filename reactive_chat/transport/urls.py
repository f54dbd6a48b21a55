"""Normalizes URLs by httpx's rules, on which stored checkpoint keys and provider state depend."""

import re

import msgspec

# The URLs that httpx leaves unchanged. They skip its import, which takes longer than the first request.
_NORMAL_URL = re.compile(
    r"""(?!.*(?:xn--|/\.))(https?)://  # No IDNA label and no dot segment.
    ([a-z][a-z0-9.-]*|(?:(?:25[0-5]|(?:2[0-4]|1\d|[1-9])?\d)\b\.?){4})
    (?::(?!80\b|443\b)[1-9]\d{0,4})?
    (?:[/?][\w/?.~%:@&=+,-]*)?""",
    re.ASCII | re.VERBOSE,
)


class NormalizedUrl(msgspec.Struct, frozen=True):
    text: str
    """The URL without its user information."""
    scheme: str
    host: str
    user_info: str | None = None
    """The decoded `username:password`."""


def normalize_url(url: str) -> NormalizedUrl:
    """Raise `ValueError` if `url` is invalid."""
    if isinstance(url, str) and (match := _NORMAL_URL.fullmatch(url)):
        return NormalizedUrl(url, match[1], match[2])
    import httpx

    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise ValueError(*error.args) from None
    if not parsed.userinfo:
        return NormalizedUrl(str(parsed), parsed.scheme, parsed.host)
    user_info = f"{parsed.username}:{parsed.password}"
    return NormalizedUrl(str(parsed.copy_with(userinfo=b"")), parsed.scheme, parsed.host, user_info)
