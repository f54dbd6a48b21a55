"""Parses rate limit and Retry-After response headers."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from sys import intern
from typing import Any

from reactive_chat.domain.response import RateLimit

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_delay(text: str) -> float | None:
    """Return the seconds from now for a number, a duration (`1m30.5s`), or a Unix, ISO or HTTP timestamp."""
    text = text.strip()
    if len(text) > 64:
        return None
    if ":" not in text:
        if (duration := _parse_duration(text)) is not None:
            return duration
        if re.fullmatch(r"\d+(\.\d+)?", text):
            number = float(text)
            timestamp = number if number < 1e12 else number / 1000
            return number if number < 1e9 else max(0.0, timestamp - time.time())
    try:
        return max(0.0, _parse_date(text).timestamp() - time.time())
    except ValueError, OverflowError:
        return None


def _parse_date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        from email.utils import parsedate_to_datetime

        return parsedate_to_datetime(text)


@lru_cache(1024)
def _parse_duration(text: str) -> float | None:
    if not re.fullmatch(r"(\d+(\.\d+)?(ms|s|m|h|d))+", text):
        return None
    return sum(float(n) * _SECONDS_PER_UNIT[unit] for n, unit in re.findall(r"([\d.]+)([a-z]+)", text))


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    if "retry-after-ms" in headers:
        return parse_delay(headers["retry-after-ms"] + "ms")
    return parse_delay(headers["retry-after"]) if "retry-after" in headers else None


def _parse_count(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 19 else None


_PARSERS = {"limit": _parse_count, "remaining": _parse_count, "reset": parse_delay}
# If several headers have one field, the last takes precedence. An interned keyword is matched faster.
_HEADER_FIELDS = [
    (template.format(kind=kind, unit=unit), intern(f"{unit}_{kind}"), parse)
    for template, units in [
        ("anthropic-ratelimit-{unit}-{kind}", ["requests", "tokens"]),
        ("x-ratelimit-{kind}", ["requests"]),
        ("x-ratelimit-{kind}-{unit}", ["requests", "tokens"]),
    ]
    for unit in units
    for kind, parse in _PARSERS.items()
]


def parse_rate_limit(headers: Mapping[str, str]) -> RateLimit | None:
    fields: dict[str, Any] = {}
    for header, name, parse in _HEADER_FIELDS:
        if header in headers and (value := parse(headers[header])) is not None:
            fields[name] = value
    return RateLimit(**fields) if fields else None
