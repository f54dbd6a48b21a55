"""Notebook output of responses and live streams. Two Markdown parsers simulate the front ends."""

import re
import signal
import subprocess
import sys
import threading
import time
from html.parser import HTMLParser

import pytest
import reactivex
from hypothesis import given, settings
from hypothesis import strategies as st

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ChatResponse,
    ChatResponseMetadata,
    ConfigurationError,
    Generation,
    InvalidDataError,
    OverloadedError,
    Reasoning,
    ToolCall,
)
from reactive_chat.notebook import show, side_by_side
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, Reply, wait_until

InteractiveShell = pytest.importorskip("IPython").InteractiveShell
PARSERS = [
    pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table").render,
    pytest.importorskip("mistune").html,
]
ALLOWED_TAGS = set("a blockquote br code details div em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong".split())
ALLOWED_TAGS |= set("s summary table tbody td th thead tr ul".split())


class ParsedPage(HTMLParser):
    """`text_nodes` holds each text node with the tags of its ancestors."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.text_nodes, self.open_tags = [], [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.open_tags.append(tag)

    def handle_endtag(self, tag):
        while self.open_tags and self.open_tags.pop() != tag:
            pass

    def handle_data(self, data):
        self.text_nodes.append((tuple(self.open_tags), data))

    def get_text(self, *ancestors):
        return "".join(data for tags, data in self.text_nodes if set(ancestors) <= set(tags))


def render_pages(value):
    value = AssistantMessage(value) if isinstance(value, str) else value
    return [ParsedPage(parse(value._repr_markdown_())) for parse in PARSERS]


@pytest.fixture
def frames(monkeypatch):
    """The Markdown of each display update, in a real IPython shell."""
    frames = []
    shell = InteractiveShell.instance()
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **_: frames.append(data["text/markdown"]))
    yield frames
    shell.events.trigger("post_run_cell", None)
    InteractiveShell.clear_instance()


def interrupt_when(condition):
    def send_interrupt():
        wait_until(condition, 30)
        time.sleep(0.3)  # Let the cell block first, as it does when a user interrupts.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=send_interrupt, daemon=True).start()


def test_response_displays_as_escaped_source_without_extras():
    program = """
import sys
extras = "IPython pandas matplotlib pydantic genai_prices markdown_it pygments".split()
sys.modules.update(dict.fromkeys(extras))
import reactive_chat as rc
assert "reactive_chat.notebook" not in sys.modules
print(rc.ChatResponse([rc.Generation(rc.AssistantMessage(sys.argv[1]))])._repr_markdown_())
"""
    text = "**Hi**\n\n  </div><img src=x> ![a](http://h/i) $x$"
    output = subprocess.check_output([sys.executable, "-c", program, text], text=True)
    for parse in PARSERS:
        page = ParsedPage(parse(output))
        assert page.get_text("div") == text
        assert [tag for tag, _ in page.tags] == ["div", "span", "span"]
        assert "[notebook]" in page.tags[0][1]["title"]


def test_displaying_a_stream_sends_no_request(frames):
    model = FakeChatModel("Hi")
    stream = ChatClient(model).prompt("Hi").stream()
    for value in (stream, stream.content(), stream.chat_response(), model.stream("Hi")):
        data, _ = InteractiveShell.instance().display_formatter.format(value)
        assert "nothing" in data["text/plain"]
    assert model.prompts == []


def test_reasoning_and_tool_calls_are_collapsed_above_the_footer():
    def double(number: int) -> int:
        return number * 2

    call = ToolCall("1", "function", "double", '{"number": 21}')
    model = FakeChatModel((Reasoning("Hmm"), call), "It is **known**", name="small")
    response = ChatClient(model, tools=[double]).prompt("?").call().chat_response()
    for page in render_pages(response):
        assert page.get_text("summary") == "ReasoningTool call double"
        assert page.get_text("details", "pre") == '{"number": 21}42'
        assert page.get_text("strong") == "known"
        usage = response.metadata.usage
        tokens = f"tokens: {usage.prompt_tokens} in, {usage.completion_tokens} out"
        assert f"small · {tokens} · {response.metadata.timing.total:.2f} s · stop" in page.get_text()


def test_every_candidate_is_rendered():
    response = ChatResponse([Generation(AssistantMessage(text), index=i) for i, text in enumerate("AB")])
    assert render_pages(response)[0].get_text().split() == ["Candidate", "0", "A", "Candidate", "1", "B"]


@pytest.mark.parametrize(
    ("text", "ancestors", "expected"),
    [
        ("Use `<b>*a*</b>` here", ["code"], "<b>*a*</b>"),
        ("`` a`b ``", ["code"], "a`b"),
        ("```html\n<p>&amp;\n\n\t![a](b)\n```\nafter", ["pre"], "<p>&amp;\n\n\t![a](b)"),
        ("````\n```\nin\n```\n````", ["pre"], "```\nin\n```"),
        ("~~~\r\na < b\r\n~~~\r\n", ["pre"], "a < b"),
        ("- a\n  - b\n    ```\n    if x:\n        <y>\n    ```\n- c", ["li", "pre"], "if x:\n    <y>"),
        ("1. ```sh\n   ls <a\n   ```", ["li", "pre"], "ls <a"),
        ("> ```\n> a\n>   <b>\n> ```", ["blockquote", "pre"], "a\n  <b>"),
        ("Code:\n\n    a[0] < 1\n\n    b\n\nafter", ["pre"], "a[0] < 1\n\nb"),
        ("1. a\n\n    b < c", ["li", "p"], "ab < c"),
        ("| a |\n|---|\n| `x\\|y` |", ["td"], "x|y"),
        ("From $5 to $10, or US$20/$30", ["span"], "$$$$"),
        (r"So $a_1 < b^*$ and \(\pi\)", ["span"], r"\(a_1 < b^*\)\(\pi\)"),
        ("$$\n\\frac{a}{b}\n$$", ["span"], r"$$\frac{a}{b}$$"),
        (r"\*a\* \[1\] &copy; AT&T C:\dir a<b", ["p"], r"*a* [1] © AT&T C:\dir a<b"),
        ("See https://a.example/b_(c)?d=1&e=2.", ["a"], "https://a.example/b_(c)?d=1&e=2"),
        ("![A cat](https://a.example/cat.png)", ["a"], "Image: A cat"),
        ("https://a.example/__init__.py", ["a"], "https://a.example/__init__.py"),
        ("[https://a.example](https://b.example)", ["a"], "https://a.example"),
        ("[a](javascript:b) [c](/d) <file:///e>", ["p"], "[a](javascript:b) [c](/d) <file:///e>"),
        ("[![CI](https://a.example/b.svg)](https://a.example)", ["a"], "CI"),
        ("[1]: https://a.example", ["p"], "[1]: https://a.example"),
        ("So:\n\\[\na\n=\n- b\n\\]\nafter", ["span"], "$$a\n=\n- b$$"),
        ("> $$\n> a\n> $$", ["blockquote", "span"], "$$a$$"),
        (r"$\href{a}{b}$", ["code"], r"\href{a}{b}"),
        ("| a |\n|---|\n| x<br>y `<br>` |", ["td"], "xy <br>"),
        ("a<br>b", ["p"], "a<br>b"),
        ("```py\nunclosed <b>", ["pre"], "unclosed <b>"),
        ("$$\nunclosed\n\nafter", ["p"], "after"),
        ("half \ud83d\x1b[0m", ["p"], "half \ufffd\ufffd[0m"),
    ],
)
def test_rendered_markdown_preserves_text(text, ancestors, expected):
    assert [page.get_text(*ancestors) for page in render_pages(text)] == [expected] * len(PARSERS)


@pytest.mark.parametrize("marker", ["> ", "- ", "1. ", "[", "![", "*a "])
def test_deep_nesting_hides_no_text(marker):
    for page in render_pages(f"{marker * 500}inner\n\nafter"):
        assert "inner" in page.get_text() and "after" in page.get_text()


FRAGMENTS = [
    *'` `` ``` ~~~ \\ $ $$ \\( \\) \\[ \\] ! [ ] ( ) < > | * _ # " &#36; &lt; @@0@@ a {x=y}'.split(),
    *["\n", "\n\n", "\r", " ", "    ", "\t", "- ", "1. ", "> ", "\n|-|\n", "\u2028", "mermaid\n"],
    *[
        "<img src=x>",
        "</div>",
        "<!--",
        "![a](http://h/i)",
        "[a](javascript:b)",
        "[a]: http://h/i",
        "http://h/",
    ],
    *["\\href{a}{b}", "\\begin{equation}", "[a](http://h/"],
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))
def test_untrusted_text_cannot_inject_markup(text):
    message = AssistantMessage([Reasoning(text), text, ToolCall("1", "function", text, text)])
    response = ChatResponse([Generation(message)], ChatResponseMetadata(model=f"{text}END"))
    assert not any(
        marker in response._repr_markdown_() for marker in ("[", "`", "$", "\\", "~~~", "<img", "<!")
    )
    for page in render_pages(response):
        for tag, attributes in page.tags:
            assert tag in ALLOWED_TAGS
            assert attributes.keys() <= {"style", "href", "target", "rel", "start"}
            assert attributes.get("href", "http://").startswith("http://")
        assert [tags for tags, data in page.text_nodes if data.endswith("END")] == [("div",)]
        # In TeX, two backslashes are a line break, and the letters after them are not a command.
        scanned_texts = [data.replace("\\\\", " ") for tags, data in page.text_nodes if "code" not in tags]
        assert not any("\\href" in data or "\\begin" in data for data in scanned_texts)


@pytest.mark.parametrize("view", [lambda s: s, lambda s: s.chat_response(), lambda s: s.content()])
def test_show_accepts_client_stream_chunks_or_text(view, server, frames):
    first_chunk_displayed = threading.Event()
    first, *rest = encode_response("Hel", "lo")[1:]
    server.reply(Reply(first, first_chunk_displayed, *rest))
    threading.Thread(
        target=lambda: (wait_until(lambda: "Hel" in "".join(frames), 30), first_chunk_displayed.set())
    ).start()
    assert show(view(ChatClient(create_mock_model(server)).prompt("Hi").stream())).text == "Hello"
    assert ParsedPage(frames[-1]).get_text("p") == "Hello" and "streaming" not in frames[-1]
    assert len(server.requests) == 1


def test_interrupt_closes_the_socket_and_returns_the_partial_response(server, frames):
    server.reply(Reply(encode_event("Hel"), 0.01, encode_event("lo"), HANG))
    interrupt_when(lambda: "Hello" in "".join(frames))
    response = show(create_mock_model(server).stream("Hi"))
    assert (response.text, response.result.metadata.finish_reason) == ("Hello", "cancelled")
    assert response.metadata.usage.estimated and "cancelled" in frames[-1]
    assert server.requests[0].client_disconnected.wait(10)


def test_interrupt_before_first_chunk_estimates_usage(server, frames):
    server.reply(Reply(HANG))
    interrupt_when(lambda: server.requests)
    usage = show(create_mock_model(server).stream("word " * 800)).metadata.usage
    assert usage.estimated and usage.prompt_tokens > 900


def test_repeated_call_ids_keep_their_own_results():
    def weather(city: str) -> str:
        return {"Oslo": "snow", "Rome": "sunny"}[city]

    calls = [ToolCall("0", "function", "weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Rome")]
    response = ChatClient(FakeChatModel(*calls, "Done"), tools=[weather]).prompt("Hi").call().chat_response()
    words = re.findall("Oslo|snow|Rome|sunny|Done", response._repr_markdown_())
    assert words == ["Oslo", "snow", "Rome", "sunny", "Done"]


def test_error_is_raised_and_partial_text_stays_displayed(frames):
    with pytest.raises(OverloadedError) as exc_info:
        show(FakeChatModel(("So far", OverloadedError("Busy"))).stream("Hi"))
    assert exc_info.value.partial.text == "So far"
    assert ParsedPage(frames[-1]).get_text("p") == "So far" and "OverloadedError: Busy" in frames[-1]


def test_redraws_are_throttled(frames):
    assert show(FakeChatModel("word " * 5000).stream("Hi")).text == "word " * 5000
    assert len(frames) < 100


def test_show_rejects_invalid_input(frames):
    with pytest.raises(ConfigurationError, match="got str"):
        show("Hi")
    with pytest.raises(InvalidDataError, match="got int"):
        show(reactivex.of(1))


def test_side_by_side_reports_each_outcome_separately(server, frames):
    server.reply(Reply(encode_event("Slow"), HANG))
    models = {
        "a": FakeChatModel("Quick"),
        "b": FakeChatModel(OverloadedError("Busy")),
        "c": create_mock_model(server),
    }
    interrupt_when(lambda: frames and all(word in frames[-1] for word in ("stop", "Busy", "Slow")))
    answers = side_by_side(models, "Hi")
    assert {label: response.text for label, response in answers.items()} == {
        "a": "Quick",
        "b": "",
        "c": "Slow",
    }
    assert [answers[label].result.metadata.finish_reason for label in "ac"] == ["stop", "cancelled"]
    assert list(answers.errors) == ["b"]
    assert answers._repr_markdown_() == frames[-1]
    assert server.requests[0].client_disconnected.wait(10)
