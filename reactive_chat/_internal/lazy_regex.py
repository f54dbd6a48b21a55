"""Regular expressions that are compiled on first use. Each takes about as long as importing a module."""

import re
from typing import cast


def compile_lazily[S: (str, bytes)](pattern: S, flags: int = 0) -> re.Pattern[S]:
    """Return a proxy of the compiled `pattern`. Call its methods: the functions of `re` do not accept it."""
    return cast("re.Pattern[S]", _LazyPattern(pattern, flags))


class _LazyPattern:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self._pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> object:
        attribute = vars(self)[name] = getattr(re.compile(self._pattern, self._flags), name)
        return attribute
