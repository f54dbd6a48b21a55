"""The assumptions about `re._parser` and `re._compiler`, checked against the running Python."""

import re
from re import _constants

import pytest

from reactive_chat import ConfigurationError
from reactive_chat._internal.compat.regex import compile_prefix_pattern


@pytest.mark.parametrize(
    ("pattern", "text", "max_width"),
    [
        (r"a[^b][0-9x].", "ac1!", 4),
        (r"ab|cde", "cde", 3),
        (r"(a(?i:b))c", "aBc", 3),
        (r"(?>ab)c", "abc", 3),
        (r"a{1,2}b{1,2}?c{1,2}+d", "aabbccd", 7),
        (r"a(?=bc)", "abc", 3),
        (r"a(?!bc)bd", "abd", 5),
        (r"\bab$", "ab\n", 2),
        (r"ab|c(?!)", "ab", 2),
        (r"(?i)\d\w", "1A", 2),
    ],
)
def test_every_prefix_of_a_match_is_recognized(pattern, text, max_width):
    prefix_pattern, window_size = compile_prefix_pattern(re.compile(pattern))
    assert window_size == max_width + 1
    assert all(prefix_pattern.match(text[:end]) for end in range(len(text)))
    assert not prefix_pattern.match("~" + text)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(r"(a)\1", "group"), (r"(a)?(?(1)b|c)", "group"), (r"a+", "bounded"), (r"a?", "empty")],
)
def test_unsupported_pattern_is_rejected(pattern, message):
    with pytest.raises(ConfigurationError, match=message):
        compile_prefix_pattern(re.compile(pattern))


def test_parser_has_no_unknown_opcode():
    """A new opcode may need a case in `compile_prefix_pattern`."""
    known = """FAILURE SUCCESS ANY ASSERT AT BRANCH CATEGORY CHARSET BIGCHARSET GROUPREF IN INFO JUMP LITERAL
        MARK MAX MIN NOT NEGATE RANGE REPEAT SUBPATTERN ATOMIC POSSESSIVE"""
    assert {opcode.name.partition("_")[0] for opcode in _constants.OPCODES} == set(known.split())
