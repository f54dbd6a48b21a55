"""Encodes any text or record for PostgreSQL, which rejects NUL characters and lone surrogates."""

import hashlib
import json
import re

import msgspec

SELECT_DATA = "coalesce(raw_data, convert_to(data::text, 'UTF8'))"
"""The SQL expression for the record that `encode_record` was given."""

_MAX_KEY_BYTES = 512  # An index row holds about 2,700 bytes.
_RESERVED_CHARACTER = re.compile("[\0\ud800-\udfff\ufffd]")
# The first group matches the valid escapes that contain what would look like an unsupported one.
_UNSUPPORTED_ESCAPE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\u0000|\\ud[89a-f]..", re.IGNORECASE)


def encode_key(key: str) -> str:
    """Return `key` if an indexed `text` column can hold it, or else its start, U+FFFD and its hash."""
    encoded = key.encode(errors="surrogatepass")
    if len(encoded) <= _MAX_KEY_BYTES and not _RESERVED_CHARACTER.search(key):
        return key
    return f"{_RESERVED_CHARACTER.sub('?', key[:100])}\ufffd{hashlib.sha256(encoded).hexdigest()}"


def encode_record(record: bytes) -> dict[str, str | None]:
    """Return the columns `data` and `raw_data` for `record`.

    `data` has the type `json`, which unlike `jsonb` keeps the text exactly. One unsupported escape in it
    would fail every query over the table, so it is replaced, and `raw_data` then holds the record.
    """
    try:
        data = text = record.decode()
        if "\\u" in text:
            data = _UNSUPPORTED_ESCAPE.sub(lambda match: match[1] or "\ufffd", text)
        msgspec.json.decode(data, type=msgspec.Raw)
    except ValueError, RecursionError:
        return {"data": None, "raw_data": f"\\x{record.hex()}"}
    return {"data": data, "raw_data": None if data == text else f"\\x{record.hex()}"}


def encode_value(value: object) -> dict[str, str | None]:
    """Return the columns for `value` as JSON. msgspec's encoder would reject a lone surrogate."""
    return encode_record(json.dumps(value, default=msgspec.to_builtins).encode())
