"""Makes text encodable as UTF-8."""


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, such as those in a file name or a truncated emoji."""
    return text.encode(errors="backslashreplace").decode()
