"""The chat app's incremental Markdown renderer."""

import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.example_servers import ROOT

FRAGMENTS = [
    "\n",
    "\n\n",
    "\r\n",
    "\r",
    "word",
    "  ",
    "- ",
    "1",
    ". ",
    "> ",
    "#",
    " ",
    "```",
    "|a",
    "|-",
    "==",
    "*",
]


@pytest.fixture(scope="module")
def rendering():
    return runpy.run_path(str(ROOT / "docs/examples/chat_app/rendering.py"))


def render_deltas(renderer, deltas):
    """Return the updates for one delta per interval, followed by intervals without text."""
    updates = []
    for delta in [*deltas, *[""] * 100]:
        renderer.append(delta)
        updates += renderer.render_update()
    return updates


def join_updates(updates):
    return "".join(update["closed_html"] for update in updates) + updates[-1]["open_html"]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=20, max_size=60))
def test_the_updates_add_up_to_the_whole_answer(rendering, deltas):
    renderer = rendering["AnswerRenderer"]()
    assert join_updates(render_deltas(renderer, deltas)) == renderer.render_whole()["html"]


@pytest.mark.parametrize(
    ("prefix", "delta"),
    [("", "word " * 40 + "\n\n"), ("```\n", "code " * 40 + "\n")],
    ids=["many blocks", "one block"],
)
def test_the_rendered_size_is_linear_in_the_length_of_the_answer(rendering, prefix, delta):
    def measure_rendered_size(delta_count):
        renderer = rendering["AnswerRenderer"]()
        updates = render_deltas(renderer, [prefix, *[delta] * delta_count])
        assert join_updates(updates) == renderer.render_whole()["html"]
        return sum(len(update["closed_html"]) + len(update["open_html"]) for update in updates)

    assert measure_rendered_size(500) < 13 * measure_rendered_size(50)
