"""The cache scope of a custom model, which follows its settings but not its counters and connections."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import unwrap
from typing import Any

from reactive_chat.models.base import ChatModel


class CustomScope:
    """Attributes a change during one of the model's requests to the model, and any other to the user."""

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self._scope: list[object] = []
        self._idle_digest: object = None
        self._requests: set[object] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomScope, (self._model,)

    def read_scope(self) -> list[object]:
        if not (self._scope and self._requests):
            scope = ChatModel.get_cache_scope(self._model)
            if scope[0] != self._idle_digest:
                self._scope, self._idle_digest = scope, scope[0]
        return [*self._scope, _list_settings(self._model)]

    def begin_request(self) -> Callable[[], None]:
        """Return an idempotent function that ends the request."""
        self._requests.add(token := object())
        return partial(self._end_request, token)

    def _end_request(self, token: object) -> None:
        if self._scope and token in self._requests:
            with suppress(Exception):  # The next `read_scope` raises it, or has a new scope.
                self._idle_digest = ChatModel.get_cache_scope(self._model)[0]
        self._requests.discard(token)


def _list_settings(model: ChatModel) -> list[object]:
    """List the `str` and `float` values in the instance, its classes and the closure of `stream`."""
    values = list(getattr(model, "__dict__", {}).values())
    for base in type(model).__mro__:
        values += [value for name, value in vars(base).items() if not name.startswith("__")]
    for cell in getattr(unwrap(model.stream), "__closure__", None) or ():
        with suppress(ValueError):  # The variable is unassigned.
            values.append(cell.cell_contents)
    return [value for value in values if type(value) in (str, float)]
