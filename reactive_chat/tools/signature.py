"""Derives a tool's JSON schema and argument validation from a function's signature and docstring."""

import inspect
import json
import re
from annotationlib import Format
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints
from weakref import WeakKeyDictionary

from reactive_chat._internal.extras import import_extra
from reactive_chat._internal.type_aliases import resolve_alias
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import freeze
from reactive_chat.domain.json_schema import normalize_schema
from reactive_chat.domain.tool_arguments import parse_tool_arguments
from reactive_chat.tools.base import InvalidArgumentsError, ToolContext
from reactive_chat.tools.json_text import decode_json_text
from reactive_chat.tools.schema_validation import MAX_ERRORS, format_value

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

# Keyed by definition, so that a partial, bound method or instance created per request hits the cache.
_signature_cache: WeakKeyDictionary[Any, dict[Hashable, Signature]] = WeakKeyDictionary()


def _unwrap_callable(function: Any) -> tuple[Any, set[str]]:
    """Return the callable inside any partials and bound methods, and the keywords that the partials bind."""
    bound: set[str] = set()
    while isinstance(function, partial) or inspect.ismethod(function):
        if isinstance(function, partial):
            bound.update(function.keywords)
            function = function.func
        else:
            function = function.__func__
    return function if hasattr(function, "__name__") else type(function), bound


def get_definition(function: Callable[..., Any]) -> Any:
    """Return the function or class that holds the name, docstring and annotations of `function`."""
    return _unwrap_callable(function)[0]


def get_signature(function: Callable[..., Any]) -> Signature:
    """Return the cached signature of `function`. Arguments bound by a partial are hidden from the model."""
    definition, bound = _unwrap_callable(function)
    try:
        cached = _signature_cache.setdefault(definition, {})
        # `inspect.signature` is slow, and the parameters of a plain function or method are constant.
        is_plain = inspect.isfunction(definition) and getattr(function, "__func__", function) is definition
        if is_plain and not hasattr(definition, "__signature__"):
            key: Hashable = inspect.ismethod(function)
        else:
            key = tuple([p.name for p in _get_parameters(function, bound)])
        if key not in cached:
            cached[key] = Signature(definition, _get_parameters(function, bound))
    except ConfigurationError:
        raise
    except (NameError, TypeError, ValueError, RuntimeError) as error:
        raise ConfigurationError(f"{definition.__name__} cannot be a tool: {error}") from error
    return cached[key]


def _get_parameters(function: Callable[..., Any], bound: set[str]) -> list[Parameter]:
    # Only the parameters that the model supplies need annotations that resolve at run time.
    parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values()
    return [p for p in parameters if p.name not in bound and p.kind not in _VARIADIC]


class Signature:
    def __init__(self, definition: Any, parameters: list[Parameter]) -> None:
        pydantic = import_extra("pydantic", "tools")
        target = definition.__call__ if isinstance(definition, type) else definition
        annotations = {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}
        namespace = getattr(inspect.getmodule(definition), "__dict__", {})
        namespace = getattr(inspect.unwrap(target), "__globals__", namespace)
        type_parameters = getattr(target, "__type_params__", ())
        annotated = SimpleNamespace(__annotations__=annotations, __type_params__=type_parameters)
        types = get_type_hints(annotated, namespace, include_extras=True)
        visible = [p for p in parameters if not _is_context(types[p.name])]
        # Aliased, since pydantic reserves names such as `schema`, `model_config` and `_id`.
        self._fields = fields = {f"parameter_{index}_": p.name for index, p in enumerate(visible)}
        self._context_names = [p.name for p in parameters if _is_context(types[p.name])]
        self._positional_names = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
        config = {"extra": "forbid", "alias_generator": lambda field: fields.get(field, field)}
        definitions = [(types[p.name], ... if p.default is p.empty else p.default) for p in visible]
        by_field = dict(zip(fields, definitions, strict=True))
        self._model = pydantic.create_model("Arguments", __config__=config, **by_field)
        self._validation_error = pydantic.ValidationError
        docstring = target.__doc__ if inspect.isfunction(target) and target.__doc__ else definition.__doc__
        self.description, descriptions = _parse_docstring(docstring or "")
        schema = self._model.model_json_schema(schema_generator=_create_schema_generator())
        del schema["title"]
        for name in descriptions.keys() & schema["properties"].keys():
            schema["properties"][name].setdefault("description", descriptions[name])
        self.schema: Mapping[str, Any] = freeze(schema)

    def validate(self, arguments: str) -> dict[str, Any]:
        """Convert the JSON text `arguments` to the values of the parameters that the model supplies."""
        try:
            validated = self._validate_json(arguments.strip() or "{}")
        except self._validation_error as error:
            details = map(_format_validation_error, error.errors()[:MAX_ERRORS])
            raise InvalidArgumentsError("; ".join(details)) from None
        return {name: getattr(validated, field) for field, name in self._fields.items()}

    def _validate_json(self, text: str) -> Any:
        """The text is tried as it is first, since a validator may accept a string for a container."""
        try:
            return self._model.model_validate_json(text)
        except self._validation_error:
            arguments = parse_tool_arguments(text)
            if (decoded := decode_json_text(arguments, normalize_schema(self.schema))) == arguments:
                raise
        return self._model.model_validate_json(json.dumps(decoded))

    def bind(self, arguments: str, context: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Convert the JSON text `arguments` to positional and keyword arguments."""
        keywords = self.validate(arguments) | {name: ToolContext(context) for name in self._context_names}
        return [keywords.pop(name) for name in self._positional_names], keywords


def _format_validation_error(error: Mapping[str, Any]) -> str:
    """Format one pydantic error, as in "'values' must be an array, got '1'"."""
    name = repr(".".join(map(str, error["loc"]))) if error["loc"] else "the input"
    if error["type"] in ("missing", "extra_forbidden"):
        return f"{name} is {'required' if error['type'] == 'missing' else 'not allowed'}"
    constraint = re.sub(r"\ba valid (?=array|integer|object)", "an ", error["msg"])
    constraint, match_count = re.subn(r"^\w+ should ", "must ", constraint)
    value = format_value(error["input"])
    return f"{name} {constraint if match_count else f'is invalid ({constraint})'}, got {value}"


def _is_context(annotation: Any) -> bool:
    annotation = resolve_alias(annotation)
    if get_origin(annotation) in (Annotated, Union):
        return any(map(_is_context, get_args(annotation)))
    return annotation is ToolContext


def _parse_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Return the function's description, and the description of each parameter."""
    parsed = import_extra("docstring_parser", "tools").parse(docstring)
    descriptions = {p.arg_name: p.description for p in parsed.params if p.description}
    if not descriptions:
        return inspect.cleandoc(docstring), descriptions
    returns = parsed.returns and parsed.returns.description
    paragraphs = (parsed.description or "").strip(), returns and f"Returns: {returns}"
    return "\n\n".join(filter(None, paragraphs)), descriptions


@cache
def _create_schema_generator() -> type:
    """Omit field titles, which only repeat the field name and cost tokens in every request."""
    base = import_extra("pydantic.json_schema", "tools").GenerateJsonSchema
    return type("UntitledSchemaGenerator", (base,), {"field_title_should_be_set": lambda *_: False})
