"""Optional libraries, imported on use."""

from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from reactive_chat.domain.errors import ConfigurationError


class MissingExtraError(ConfigurationError, ImportError):
    """A feature requires an optional dependency that is not installed."""


def check_extra(module: str, extra: str) -> None:
    """Raise as `import_extra` does if `module` is missing, without importing it otherwise."""
    with suppress(ImportError):
        if find_spec(module):
            return
    import_extra(module, extra)


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise `MissingExtraError` with the command that installs `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This feature requires the module {error.name!r}, from the {extra!r} extra. "
            f'In the reactive_chat source directory, run: pip install ".[{extra}]"'
        ) from None
