"""Partial matching of regular expressions, for text that arrives in chunks.

`re` has neither partial matching nor a public syntax tree, so this uses `re._parser` and `re._compiler`.
"""

import re
from functools import lru_cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from reactive_chat.domain.errors import ConfigurationError

MAX_MATCH_LENGTH = 8192
_END = _parser.AT, _parser.AT_END_STRING


@lru_cache(maxsize=256)
def compile_prefix_pattern(pattern: re.Pattern[str]) -> tuple[re.Pattern[str], int]:
    """Return a pattern for a text suffix that more text could complete to a match, and its window size."""
    tree = _parser.parse(pattern.pattern, pattern.flags)
    min_width, max_width = tree.getwidth()

    def build_sequence(*nodes: Any) -> Any:
        return _parser.SubPattern(tree.state, list(nodes))

    def build_branch(*branches: Any) -> Any:
        return _parser.BRANCH, (None, list(branches))

    def relax_sequence(nodes: Any) -> Any:
        return build_sequence(*[relax_node(opcode, value) for opcode, value in nodes])

    def relax_node(opcode: Any, value: Any) -> Any:
        """Return a version of the node that also matches at the end of the text."""
        nonlocal max_width
        match opcode.name:
            case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY":
                return build_branch(build_sequence((opcode, value)), build_sequence(_END))
            case "BRANCH":
                return build_branch(*map(relax_sequence, value[1]))
            case "SUBPATTERN":
                return opcode, (None, value[1], value[2], relax_sequence(value[3]))
            case "ATOMIC_GROUP":
                return build_branch(relax_sequence(value))
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                return _parser.MAX_REPEAT, (value[0], value[1], relax_sequence(value[2]))
            case "ASSERT" | "ASSERT_NOT":
                max_width += value[1].getwidth()[1]
                return build_branch(build_sequence(*relax_sequence(value[1]), _END), build_sequence())
            case "AT" if value is _parser.AT_END:  # `$` also matches before a trailing newline.
                return build_branch(build_sequence((_parser.LITERAL, ord("\n")), _END), build_sequence())
            case "AT" | "FAILURE":
                return build_branch(build_sequence())
        raise ConfigurationError("A pattern must not contain a group backreference")

    prefix_tree = build_sequence(*relax_sequence(tree), _END)
    if max_width > MAX_MATCH_LENGTH:
        raise ConfigurationError(
            f"A pattern must have a bounded length of at most {MAX_MATCH_LENGTH} characters. "
            "Replace +, * and {n,} with a range such as {1,64}"
        )
    if not min_width:
        raise ConfigurationError("A pattern must not match the empty string")
    return _compiler.compile(prefix_tree, pattern.flags), max_width + 1
