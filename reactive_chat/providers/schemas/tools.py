"""Adapts the parameter schemas of tools to the receiver's dialect."""

from collections.abc import Sequence

from reactive_chat._internal.identity_cache import cache_by_item_identity
from reactive_chat.domain.errors import InvalidDataError
from reactive_chat.domain.frozen import freeze
from reactive_chat.domain.json_schema import append_description, normalize_schema
from reactive_chat.domain.options import ToolSpec
from reactive_chat.providers.schemas.cache import cache_by_schema
from reactive_chat.providers.schemas.dialects import Dialect, ProtocolName, get_tool_dialect
from reactive_chat.providers.schemas.root import flatten_root, restrict_parameter_names
from reactive_chat.providers.schemas.widening import widen_schema
from reactive_chat.providers.wire import JsonMapping, Wire


def adapt_tools(wire: Wire, tools: Sequence[ToolSpec], protocol: ProtocolName) -> Sequence[ToolSpec]:
    """Return `tools` with parameter schemas that the target of `wire` accepts."""
    if not tools:
        return ()
    return _adapt_tools(tools, get_tool_dialect(protocol, wire.target.vendor.name, wire.target.model))


@cache_by_item_identity
def _adapt_tools(tools: Sequence[ToolSpec], dialect: Dialect) -> Sequence[ToolSpec]:
    return tuple(_adapt_tool(tool.parameters, tool.name, tool.description, dialect) for tool in tools)


@cache_by_schema
def _adapt_tool(parameters: JsonMapping, name: str, description: str, dialect: Dialect) -> ToolSpec:
    try:
        root = restrict_parameter_names(flatten_root(normalize_schema(parameters)), dialect.parameter_name)
        schema = dict(freeze(widen_schema(root, dialect)))
    except InvalidDataError, RecursionError:  # Nested too deeply.
        schema = append_description({"type": "object", "properties": {}}, parameters)
    # Some servers hide the root's description from the model.
    if schema.get("description") not in (None, parameters.get("description")):
        description = f"{description}\n\n{schema.pop('description')}".strip()
    if (limit := dialect.max_description_length) and len(description) > limit:
        schema["description"] = f"{description[limit:]}\n\n{schema.get('description', '')}".strip()
        description = description[:limit]
    return ToolSpec(name, description, schema)
