"""Reads a stream that may fail."""


def collect_items(stream, error_class=Exception):
    """Return the items, and the error or None. An error of another class propagates."""
    items = []
    try:
        items.extend(stream)
    except error_class as error:
        return items, error
    return items, None
