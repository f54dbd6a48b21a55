"""Adapts a typed function to the `Tool` interface."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial, reduce, update_wrapper
from types import MethodType
from typing import Any, Protocol, Self, TypedDict, Unpack, overload

from reactive_chat._internal.validation import check_timeout, check_type
from reactive_chat.domain.errors import ConfigurationError, build_unknown_name_error
from reactive_chat.domain.options import ToolSpec
from reactive_chat.tools.base import ApprovalPredicate, Tool
from reactive_chat.tools.channel import ToolChannel
from reactive_chat.tools.output import ToolOutput, convert_output
from reactive_chat.tools.signature import Signature, get_definition, get_signature
from reactive_chat.tools.streaming import STREAM_TYPES, await_result, read_stream
from reactive_chat.tools.threads import run_in_thread

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Settings(TypedDict, total=False):
    name: str | None
    description: str | None
    timeout: float | None
    needs_approval: bool | ApprovalPredicate
    return_direct: bool
    must_finish: bool


class FunctionTool[**P, R](Tool):
    """Calling it calls the function directly, without validation, timeout or approval."""

    validates_arguments = True

    def __init__(self, function: Callable[P, R], settings: Settings) -> None:
        if isinstance(function, FunctionTool):
            settings = function._settings | settings
            function = function._function
        check_type("A tool", function, Callable, "callable")
        if unknown := settings.keys() - Settings.__annotations__.keys():
            raise build_unknown_name_error("tool setting", min(unknown), Settings.__annotations__)
        self.timeout = settings.get("timeout")
        check_timeout("timeout", self.timeout)
        update_wrapper(self, function, updated=())
        # Evaluate the annotations now, before a loop variable changes. Forward references are deferred.
        with suppress(NameError):
            getattr(get_definition(function), "__annotations__", None)
        self._function: Callable[P, R] = function
        self._settings: Settings = settings
        self.needs_approval = settings.get("needs_approval", False)
        self.return_direct = settings.get("return_direct", False)
        self.must_finish = settings.get("must_finish", False)

    @cached_property
    def _signature(self) -> Signature:
        # Lazy, because at decoration time a method is unbound, and its types may not be defined yet.
        return get_signature(self._function)

    @cached_property
    def spec(self) -> ToolSpec:  # type: ignore[override]
        name = self._settings.get("name") or get_definition(self._function).__name__
        if not _NAME.fullmatch(name):
            rule = "up to 64 ASCII letters, digits, _ and -"
            raise ConfigurationError(f"Invalid tool name {name!r}. Use tool(function, name=...) with {rule}")
        description = self._settings.get("description") or self._signature.description
        return ToolSpec(name, description, self._signature.schema)

    def parse_arguments(self, arguments: str) -> dict[str, Any]:
        return self._signature.validate(arguments)

    async def run(self, arguments: str, context: Mapping[str, Any]) -> ToolOutput:
        return await self._run_with_channel(arguments, context, None)

    async def _run_with_channel(
        self, arguments: str, context: Mapping[str, Any], channel: ToolChannel | None
    ) -> ToolOutput:
        positional, keywords = self._signature.bind(arguments, context)
        call = partial(self._function, *positional, **keywords)
        is_async = inspect.iscoroutinefunction(self._function) or inspect.isasyncgenfunction(self._function)
        result = await await_result(call() if is_async else await run_in_thread(call))
        if isinstance(result, STREAM_TYPES):
            result = await read_stream(result, channel)
        return convert_output(result)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> FunctionTool[..., R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not inspect.isfunction(self._function):
            return self
        return FunctionTool(MethodType(self._function, instance), self._settings)

    def __reduce__(self) -> tuple[Any, ...]:
        function = self._function
        if inspect.isfunction(function):
            path = function.__qualname__.split(".")
            module: object = sys.modules.get(function.__module__)
            if reduce(lambda owner, name: getattr(owner, name, None), path, module) is self:
                # The decorator rebound the qualified name, which pickle uses to look up the function.
                function.__qualname__ += ".__wrapped__"
        return FunctionTool, (function, self._settings)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FunctionTool):
            return False
        return (self._function, self._settings) == (other._function, other._settings)

    def __hash__(self) -> int:
        return hash(get_definition(self._function))

    def __repr__(self) -> str:
        return f"tool({get_definition(self._function).__name__})"


class _Decorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> FunctionTool[P, R]: ...


@overload
def tool[**P, R](function: Callable[P, R], /, **settings: Unpack[Settings]) -> FunctionTool[P, R]: ...
@overload
def tool(**settings: Unpack[Settings]) -> _Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **settings: Unpack[Settings]) -> Any:
    """Add settings to a function, as `@tool(timeout=5)` or `tool(function, timeout=5)`.

    Args:
        function: A typed function, plain or async. It streams if it is a generator or returns an Observable.
        **settings: `name`, `description`, `timeout` in seconds, `needs_approval`, `return_direct` and
            `must_finish`, as on `Tool`.

    Returns:
        A tool that can still be called as the function, or a decorator if `function` is omitted.

    Raises:
        ConfigurationError: If `function` is not callable, or a setting is unknown or invalid.
    """
    return partial(FunctionTool, settings=settings) if function is None else FunctionTool(function, settings)


def as_tool(candidate: Tool | Callable[..., Any]) -> Tool:
    return candidate if isinstance(candidate, Tool) else FunctionTool(candidate, {})
