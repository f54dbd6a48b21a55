"""Serializes a caller's data, whose strings may be instances of a subclass such as `numpy.str_`."""

import msgspec


def dump_json(data: object) -> str:
    """Return `data` as JSON text. Raise `TypeError` if it contains a value that is not JSON data."""
    return msgspec.json.encode(data, enc_hook=_convert_string).decode()


def _convert_string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return str.__str__(value)
