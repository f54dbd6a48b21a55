"""The serializable form of an exception."""

import builtins
from collections.abc import Sequence

import msgspec

from reactive_chat.domain import errors
from reactive_chat.domain.errors import AllModelsFailedError, ChatError

# An allowlist, so that reading stored data cannot import or execute arbitrary code.
_ERROR_TYPES: dict[str, type[Exception]] = {
    name: cls
    for name, cls in (vars(builtins) | vars(errors)).items()
    if isinstance(cls, type)
    and issubclass(cls, Exception)
    and not issubclass(cls, UnicodeError | ExceptionGroup)
}
_FIELDS = "provider", "status", "code", "retryable", "retry_after", "provider_request_id"


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """A serialized exception. `kind` names the first built-in or `reactive_chat` class in its MRO."""

    kind: str
    message: str
    provider: str | None = None
    status: int | None = None
    code: str | None = None
    retryable: bool | None = None
    retry_after: float | None = None
    causes: tuple[Failure, ...] = ()
    provider_request_id: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in _ERROR_TYPES:
            raise ValueError(f"unknown exception class {self.kind!r}")

    @classmethod
    def from_exception(cls, error: Exception, secrets: Sequence[str] = ()) -> Failure:
        kind = next(base.__name__ for base in type(error).__mro__ if _ERROR_TYPES.get(base.__name__) is base)
        message = error.message if isinstance(error, ChatError) else str(error)
        for secret in secrets:
            message = message.replace(secret, "***")
        details = {name: getattr(error, name) for name in _FIELDS} if isinstance(error, ChatError) else {}
        nested = error.errors if isinstance(error, AllModelsFailedError) else ()
        return cls(kind, message, **details, causes=tuple(cls.from_exception(e, secrets) for e in nested))

    def to_exception(self) -> Exception:
        kind = _ERROR_TYPES[self.kind]
        if not issubclass(kind, ChatError):
            return kind(self.message)
        error = kind(self.message, **{name: getattr(self, name) for name in _FIELDS})
        if isinstance(error, AllModelsFailedError):
            error.errors = tuple(cause.to_exception() for cause in self.causes)
        return error


def copy_error[E: Exception](error: E) -> E:
    """Copy a `ChatError`, because each run sets its own `partial` on it."""
    if not isinstance(error, ChatError):
        return error.with_traceback(None)
    copy = type(error).__new__(type(error))
    copy.args = error.args
    vars(copy).update(vars(error))
    return copy
