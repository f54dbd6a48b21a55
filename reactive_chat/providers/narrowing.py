"""Derives the schema of an event that has only text from a decoder's general schema.

Nearly all events of a stream are of that kind. msgspec verifies in C that they have no other content, which
takes a decoder a sixth of a chunk's CPU time in Python.
"""

from typing import Annotated, Any

import msgspec

NON_EMPTY_TEXT: Any = Annotated[str, msgspec.Meta(min_length=1)]
MAX_MISS_COUNT = 8
"""A decoder stops trying its narrow schema after this many mismatches, since each costs a second parse."""


def narrow_struct(struct: type[msgspec.Struct], **fields: Any) -> Any:
    """Return a Struct that rejects any value other than null in the fields of `struct`, except `fields`.

    Each of `fields` is the type of a required field, or a tuple of a type and a default.
    """
    specs = dict.fromkeys(struct.__struct_fields__, (None, None)) | fields
    entries: Any = [(name, *spec) if type(spec) is tuple else (name, spec) for name, spec in specs.items()]
    return msgspec.defstruct(struct.__name__, entries, kw_only=True, gc=False)
