"""The tool interface, and the execution of one tool call."""

import asyncio
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from reactive_chat._internal.extras import MissingExtraError
from reactive_chat._internal.surrogates import escape_surrogates
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.messages import ToolMessage
from reactive_chat.domain.meter import Meter
from reactive_chat.domain.options import ToolSpec
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.tool_arguments import normalize_tool_arguments, parse_tool_arguments
from reactive_chat.tools.channel import ToolChannel
from reactive_chat.tools.output import ToolOutput, convert_output
from reactive_chat.tools.schema_validation import validate_arguments
from reactive_chat.tools.streaming import STREAM_TYPES, ToolStream, await_result, read_stream
from reactive_chat.tools.sub_agents import enter_sub_agent_scope
from reactive_chat.tools.threads import abandoned_threads, run_in_thread

# Wraps each tool call. `await proceed()` runs the tool, and returns its result or failure as a message.
type ToolHook = Callable[[ToolCall, Callable[[], Awaitable[ToolMessage]]], Awaitable[ToolMessage]]
type ApprovalPredicate = Callable[[dict[str, Any], ToolContext], bool | Awaitable[bool]]


class ToolError(ChatError):
    """Raise this in a tool to send an error message to the model.

    For any other exception the model receives only "The tool failed.", so that no internal details leak.
    """


class InvalidArgumentsError(ToolError):
    """The model's arguments failed validation. `execute_tool` adds the tool name to the message."""


class ToolContext(dict[str, Any]):
    """The request's context, injected into a tool parameter annotated with this type.

    The parameter is omitted from the tool's schema, so the model can neither see nor set it.
    """


class Tool(ABC):
    """The base class of tools. Use `tool()` to create one from a function.

    Attributes:
        spec: The name, description and parameter schema that are sent to the model.
        timeout: The time limit of one call in seconds, or None for no limit.
        needs_approval: Whether the run pauses until the application approves or denies the call. It may be a
            predicate, plain or async, of the validated arguments and the request's context.
        return_direct: Whether the tool's result ends the run and becomes its response.
        must_finish: Whether a started call completes, and its result is recorded, even after disposal.
        validates_arguments: Whether `run` validates its arguments, which replaces the check against `spec`.
    """

    spec: ToolSpec
    timeout: float | None = None
    needs_approval: bool | ApprovalPredicate = False
    return_direct: bool = False
    must_finish: bool = False
    validates_arguments: bool = False

    @abstractmethod
    def run(
        self, arguments: str, context: Mapping[str, Any]
    ) -> Awaitable[ToolOutput | ToolStream] | ToolStream:
        """Execute one call. Override it with an `async def`, or with a generator.

        Args:
            arguments: The call's JSON text. It is valid under `spec`, unless `validates_arguments` is true.
            context: The request's context.

        Returns:
            The result for the model: a string, or a sequence of strings and `Media`. A generator or an
            Observable streams its items, and its value is the result.

        Raises:
            ToolError: The call failed, and the model should receive the error message.
        """

    async def _run_with_channel(
        self, arguments: str, context: Mapping[str, Any], channel: ToolChannel | None
    ) -> ToolOutput:
        result = await await_result(self.run(arguments, context))
        return (
            convert_output(await read_stream(result, channel)) if isinstance(result, STREAM_TYPES) else result
        )

    def parse_arguments(self, arguments: str) -> dict[str, Any]:
        """Validate a call's arguments, without running it.

        Args:
            arguments: The call's JSON text.

        Returns:
            The values by parameter name. By default, they are validated against the schema in `spec`.

        Raises:
            ToolError: The arguments are invalid.
        """
        if (values := parse_tool_arguments(arguments)) is None:
            raise InvalidArgumentsError("the input must be a JSON object")
        try:
            return validate_arguments(values, self.spec.parameters)
        except MissingExtraError:
            raise
        except ValueError as error:
            raise InvalidArgumentsError(str(error)) from None


def keep_result[F: Callable[..., Awaitable[ToolMessage]]](hook: F) -> F:
    """Declare that a tool hook returns the result unchanged, so that a direct answer can stream past it.

    Args:
        hook: A function for `ChatRequest.with_tool_hook`.

    Returns:
        `hook`.
    """
    vars(hook)["keeps_result"] = True
    return hook


def get_arguments(call: ToolCall) -> str:
    """The text that a tool and its predicate get. A call keeps `null`, which means no arguments, as sent."""
    return normalize_tool_arguments(call.arguments) or call.arguments


async def evaluate_needs_approval(tool: Tool, call: ToolCall, context: Mapping[str, Any]) -> bool:
    """A predicate that fails counts as true. Raises `InvalidArgumentsError`, since such a call cannot run."""
    if not callable(predicate := tool.needs_approval):
        return bool(predicate)
    try:
        evaluate = partial(predicate, tool.parse_arguments(get_arguments(call)), ToolContext(context))
        result = evaluate() if iscoroutinefunction(predicate) else await run_in_thread(evaluate)
        return bool(await result if isawaitable(result) else result)
    except InvalidArgumentsError:
        raise
    except Exception as error:
        logging.getLogger("reactive_chat").warning("needs_approval of %r failed", call.name, exc_info=error)
        return True


def _prepare_arguments(tool: Tool, call: ToolCall) -> str:
    """Return the text for `tool.run`. The model saw a wider schema, so the original is checked here."""
    text = get_arguments(call)
    if tool.validates_arguments:
        return text
    decoded = Tool.parse_arguments(tool, text)
    return text if decoded == parse_tool_arguments(text) else json.dumps(decoded, ensure_ascii=False)


def describe_invalid_arguments(call: ToolCall, error: ToolError) -> str:
    return f"Invalid arguments for tool {call.name!r}: {error}"


def build_error_result(call: ToolCall, message: str, detail: str | None = None) -> ToolMessage:
    detail = detail and escape_surrogates(detail)
    return ToolMessage(escape_surrogates(message), call.id, call.name, is_error=True, detail=detail)


async def execute_tool(
    tool: Tool, call: ToolCall, context: Mapping[str, Any], channel: ToolChannel, meters: Sequence[Meter]
) -> ToolMessage:
    """Run `call`, and return its result or failure as a message. Only cancellation propagates."""
    deadline, threads = asyncio.timeout(tool.timeout), abandoned_threads.get([])
    abandoned_threads.set(threads)
    channel.deadline = deadline
    try:
        async with deadline:
            with enter_sub_agent_scope(meters):
                output = await tool._run_with_channel(_prepare_arguments(tool, call), context, channel)
            return ToolMessage(output, call.id, call.name)
    except InvalidArgumentsError as error:
        return build_error_result(call, describe_invalid_arguments(call, error))
    except ToolError as error:
        return build_error_result(call, str(error))
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # SystemExit (as from argparse) and the cancellation of a task that the tool awaits are tool failures.
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        if deadline.expired():
            warning = " It may still take effect." if threads else ""
            return build_error_result(call, f"The tool timed out after {tool.timeout:g} s.{warning}")
        logging.getLogger("reactive_chat").warning("The tool %r failed", call.name, exc_info=error)
        return build_error_result(call, "The tool failed.", f"{type(error).__name__}: {error}")
