"""Structured output: derives a JSON schema from a type, and parses responses into that type."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints

import msgspec

from reactive_chat._internal.extras import import_extra
from reactive_chat._internal.type_aliases import is_alias, resolve_alias
from reactive_chat.client.json_extraction import extract_json
from reactive_chat.client.json_scanning import WRAPPER_KEY, WRAPPER_START
from reactive_chat.domain import errors
from reactive_chat.domain.commentary import get_answer_text
from reactive_chat.domain.errors import ConfigurationError, OutputError
from reactive_chat.domain.frozen import freeze
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.tool_arguments import escape_control_characters, is_json_object

_WRAPPED_VALUE = re.compile(rf"{WRAPPER_START}(.*)\}}", re.DOTALL)
_MAX_ERRORS = 10


class Output[T]:
    """The schema and parser of an output type. Providers require an object, so other types are wrapped."""

    def __init__(self, output_type: Any) -> None:
        self.type = output_type
        try:
            schema, self.validate = _compile_type(output_type)
        except NameError as error:
            raise ConfigurationError(f"Invalid output type {output_type!r}: {error}") from None
        definitions = schema.pop("$defs", {})
        if "$ref" in schema:
            reference = schema.pop("$ref")
            name = reference.rpartition("/")[2]
            schema = definitions[name] | schema
            if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
                del definitions[name]
        self.is_wrapped = schema.get("type") != "object"
        if self.is_wrapped:
            schema = {"type": "object", "properties": {WRAPPER_KEY: schema}, "required": [WRAPPER_KEY]}
        self.schema = freeze(schema | ({"$defs": definitions} if definitions else {}))

    def __reduce__(self) -> tuple[Any, ...]:
        return get_output, (self.type,)

    def get_element_output(self) -> tuple[Output[Any], bool]:
        """Return the `Output` of a list's element type, and whether the list itself has constraints."""
        output_type, is_constrained = resolve_alias(self.type), False
        while get_origin(output_type) is Annotated:
            output_type, is_constrained = resolve_alias(get_args(output_type)[0]), True
        if get_origin(output_type) not in (list, Sequence) or not get_args(output_type):
            raise ConfigurationError(f"items() requires .output(list[Item]), got output type {output_type!r}")
        return get_output(get_args(output_type)[0]), is_constrained

    def parse_entity(self, response: ChatResponse) -> T:
        return cast(T, self.parse_response(response, self.validate))

    def is_usable(self, response: ChatResponse) -> bool:
        """Whether `response` has a valid entity, or calls tools and so is not the final answer."""
        if response.result and response.result.output.tool_calls:
            return True
        try:
            self.parse_entity(response)
        except Exception:  # A validator may raise any type of error.
            return False
        return True

    def parse_response[V](self, response: ChatResponse, parse: Callable[[str], V]) -> V:
        """Apply `parse` to the JSON in an aggregated `response`. Raise `OutputError` if that fails."""
        _check_finish_reason(response)
        try:
            text, answer = extract_json(get_answer_text(response.result.output) if response.result else "")
            if text.startswith(("{", "[", '"')) and not is_json_object(text):
                text = escape_control_characters(text)
            self._reject_schema_echo(text)
            first, *alternatives = self._get_candidates(text, answer)
            try:
                return parse(first)
            except ValueError:
                for alternative in alternatives:
                    with suppress(ValueError):
                        return parse(alternative)
                raise
        except ValueError as error:
            raise build_invalid_output_error(response, error) from error

    def _reject_schema_echo(self, text: str) -> None:
        """Small models may return the schema itself, which validates if no field is required."""
        fields = self.schema.get("properties")
        if self.schema.get("required") or not fields or "properties" in fields:
            return
        if text.startswith("{") and "properties" in msgspec.json.decode(text, type=dict[str, msgspec.Raw]):
            raise ValueError("it repeats the schema, where data that fits the schema was asked for")

    def _get_candidates(self, text: str, answer: str) -> list[str]:
        if self.is_wrapped and (wrapped := _WRAPPED_VALUE.fullmatch(text)):
            return [wrapped[1], text]
        # Models often omit the quotes around a single string, such as an enum value.
        is_fenced = answer.strip("` \t\r\n").removeprefix("json").strip() == text
        bare = text if is_fenced else "" if "```" in answer else answer
        is_bare_string = self.is_wrapped and bare[:1] not in '{["'
        return [text, msgspec.json.encode(bare).decode()] if is_bare_string else [text]


def get_output(output_type: Any) -> Output[Any]:
    try:
        hash(output_type)
    except TypeError:
        return Output(output_type)
    return _get_cached_output(output_type)


_get_cached_output: Callable[[Any], Output[Any]] = lru_cache(256)(Output)


def _compile_type(output_type: Any) -> tuple[dict[str, Any], Callable[[str], Any]]:
    pydantic = import_extra("pydantic", "tools")
    if not (isinstance(output_type, type) or get_origin(output_type) or is_alias(output_type)):
        raise ConfigurationError(f"output() requires a type, got an instance of {type(output_type).__name__}")
    try:
        adapter = pydantic.TypeAdapter(output_type)
        return adapter.json_schema(), adapter.validate_json
    except pydantic.PydanticUserError as error:
        # Pydantic does not support msgspec structs.
        with suppress(TypeError):
            if not _has_constraints(output_type, set()):
                decoder = msgspec.json.Decoder(output_type, strict=False)
                return msgspec.json.schema(output_type), decoder.decode
        cause = error.message
        if error.code == "schema-for-unknown-type":
            cause = f"{cause.partition('. ')[0]}. msgspec structs cannot be mixed with pydantic types"
        raise ConfigurationError(f"Invalid output type {output_type!r}: {cause}") from None


def _has_constraints(output_type: Any, seen: set[object]) -> bool:
    """Whether `output_type` uses pydantic types or constraints, which msgspec would silently ignore."""
    if type(output_type).__module__.startswith(("pydantic", "annotated_types")):
        return True
    nested_types, origin = [*get_args(output_type)], get_origin(output_type) or output_type
    if isinstance(origin, type) and origin not in seen:
        seen.add(origin)
        nested_types += get_type_hints(origin, include_extras=True).values()
    elif is_alias(origin) and origin not in seen:
        seen.add(origin)
        nested_types += origin.__value__, resolve_alias(origin)  # Resolving applies type defaults.
    return any(_has_constraints(item, seen) for item in nested_types)


def _check_finish_reason(response: ChatResponse) -> None:
    result = response.result
    reason = result.metadata.finish_reason if result else None
    refusal = result.output.refusal if result and result.output else None
    if refusal or reason is FinishReason.CONTENT_FILTER:
        message = f"The model refused: {refusal}" if refusal else "A content filter blocked the response"
        raise _build_error(errors.OutputRefusedError, message, response, refusal)
    if reason in (FinishReason.LENGTH, FinishReason.CANCELLED):
        cause = "the token limit. Increase max_tokens" if reason is FinishReason.LENGTH else "cancellation"
        raise _build_error(errors.OutputCutOffError, f"The response was truncated by {cause}", response)
    if calls := response.pending_calls:
        names = ", ".join(call.name for call in calls)
        message = f"The run has no output yet, because tool calls await approval or a result: {names}"
        raise errors.PendingCallsError(message, provider=response.metadata.provider, partial=response)


def build_invalid_output_error(response: ChatResponse, error: ValueError) -> OutputError:
    details = str(error)
    if hasattr(error, "errors"):  # Pydantic's default message is long, and includes the input.
        items = error.errors()[:_MAX_ERRORS]
        details = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}".removeprefix(": ") for e in items)
    return _build_error(errors.InvalidOutputError, f"The answer is not valid: {details}", response)


def _build_error(
    error_class: type[OutputError], message: str, response: ChatResponse, text: str | None = None
) -> OutputError:
    error = error_class(message, provider=response.metadata.provider, partial=response)
    error.text = text or response.text
    return error
