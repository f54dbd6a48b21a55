"""The base class of values: versioned JSON, an abbreviated repr, and pydantic support."""

import reprlib
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import force_setattr

from reactive_chat.domain.errors import InvalidDataError
from reactive_chat.domain.frozen import freeze

FORMAT_VERSION = 1


class _ShortRepr(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Value):
            return repr(x)
        if isinstance(x, dict):
            return self.repr_dict(x, level)
        return super().repr1(str(x) if isinstance(x, str) else x, level)


_short_repr = _ShortRepr(maxstring=60, maxtuple=3, maxdict=2, maxlevel=2)


# Values cannot form reference cycles, so the garbage collector need not track a stream's chunks.
class Value(msgspec.Struct, frozen=True, gc=False):
    def to_dict(self) -> dict[str, Any]:
        """Return the value as plain JSON data, with the format version under "version"."""
        data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return {"version": FORMAT_VERSION, **data}

    def to_json(self) -> str:
        """Return `to_dict()` encoded as JSON."""
        return msgspec.json.encode(self.to_dict()).decode()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Create a value from `data`, the result of `to_dict()`.

        Raises:
            InvalidDataError: `data` has another format version, an unknown key or an invalid field.
        """
        if not isinstance(data, Mapping):
            raise InvalidDataError(f"Not a {cls.__name__}: expected an object, got {type(data).__name__}")
        if (version := data.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
            problem = f"{cls.__name__} has format version {version!r}"
            raise InvalidDataError(f"{problem}; expected {FORMAT_VERSION}")
        known_keys = {*cls.__struct_encode_fields__, "version", cls.__struct_config__.tag_field}
        if unknown := data.keys() - known_keys:
            raise InvalidDataError(f"Not a {cls.__name__}: unknown field {min(map(str, unknown))!r}")
        try:
            return msgspec.convert(data, cls)
        except (msgspec.ValidationError, RecursionError) as error:
            raise InvalidDataError(f"Not a {cls.__name__}: {error}") from None

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Create a value from `text`, the result of `to_json()`.

        Raises:
            InvalidDataError: `text` is not valid JSON, or `from_dict` rejects it.
        """
        try:
            data = msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidDataError(f"Not a {cls.__name__}: {error}") from None
        return cls.from_dict(data)

    def _freeze(self, *names: str) -> None:
        for name in names:
            force_setattr(self, name, freeze(getattr(self, name)))

    def _convert_strings(self) -> None:
        """Convert fields of a `str` subclass, such as `numpy.str_`, which msgspec cannot encode."""
        for name in self.__struct_fields__:
            if isinstance(value := getattr(self, name), str):
                force_setattr(self, name, str.__str__(value))  # Unlike `str()`, this gives an enum's value.

    def _get_repr_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        names, defaults = self.__struct_fields__, self.__struct_defaults__
        by_name = dict(zip(reversed(names), reversed(defaults), strict=False))
        return {name: getattr(self, name) for name in names if getattr(self, name) != by_name.get(name)}

    def __repr__(self) -> str:
        fields = (f"{name}={_short_repr.repr(item)}" for name, item in self._get_repr_fields().items())
        return f"{type(self).__name__}({', '.join(fields)})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(
            lambda data: data if isinstance(data, cls) else cls.from_dict(data),
            serialization=core_schema.plain_serializer_function_ser_schema(Value.to_dict),
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": "object", "title": cls.__name__}
