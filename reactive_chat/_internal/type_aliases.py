"""Resolves aliases that were declared with the `type` statement."""

from typing import Any, TypeVar, get_args, get_origin


def is_alias(annotation: Any) -> bool:
    """Compare by class name, because typing_extensions defines its own `TypeAliasType`."""
    return type(annotation).__name__ == "TypeAliasType"


def resolve_alias(annotation: Any) -> Any:
    """Resolve the outermost alias, substituting its arguments. Nested and variadic aliases remain."""
    alias = get_origin(annotation) or annotation
    if not (is_alias(alias) and all(isinstance(variable, TypeVar) for variable in alias.__type_params__)):
        return annotation
    bindings: dict[Any, Any] = dict(zip(alias.__type_params__, get_args(annotation), strict=False))
    for variable in alias.__type_params__[len(bindings) :]:
        bindings[variable] = _substitute(variable.__default__, bindings) if variable.has_default() else Any
    return resolve_alias(_substitute(alias.__value__, bindings) if bindings else alias.__value__)


def _substitute(annotation: Any, bindings: dict[Any, Any]) -> Any:
    """Substitute type variables. Python's own substitution skips a pydantic `Model[T]`, which is a class."""
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    if arguments := get_args(annotation):
        return get_origin(annotation)[tuple(_substitute(argument, bindings) for argument in arguments)]
    if variables := getattr(annotation, "__pydantic_generic_metadata__", {}).get("parameters"):
        return annotation[tuple(bindings.get(variable, variable) for variable in variables)]
    return annotation
