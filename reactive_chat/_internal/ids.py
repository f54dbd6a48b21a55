"""Random identifiers for runs, requests and tool calls."""

from os import urandom


def generate_id(prefix: str) -> str:
    return f"{prefix}_{urandom(12).hex()}"
