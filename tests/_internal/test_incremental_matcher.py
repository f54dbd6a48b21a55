"""Matching of strings across chunk boundaries."""

import re

from hypothesis import given
from hypothesis import strategies as st

from reactive_chat._internal.incremental_matcher import IncrementalMatcher


@given(st.lists(st.text("ab.", min_size=1, max_size=4), min_size=1), st.lists(st.text("ab.", max_size=4)))
def test_incremental_matcher_is_independent_of_chunk_boundaries(strings, deltas):
    matcher, segments = IncrementalMatcher(strings), [""]
    for first, *rest in [*map(matcher.feed, deltas), matcher.flush()]:
        segments[-1] += first
        segments += rest
    pattern = "|".join(map(re.escape, sorted(strings, key=len, reverse=True)))
    assert segments == re.split(f"({pattern})", "".join(deltas))


def test_incremental_matcher_buffers_only_a_possible_match():
    matcher = IncrementalMatcher(["<end>"])
    assert [matcher.feed(delta) for delta in ("a <", "b <e", "nd>", "<en")] == [
        ["a "],
        ["<b "],
        ["", "<end>", ""],
        [""],
    ]
    assert matcher.flush() == ["<en"]
