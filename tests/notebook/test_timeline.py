import io
import math
from base64 import b64decode
from xml.etree import ElementTree

import pytest
import reactivex
from reactivex import operators as ops
from reactivex.testing import TestScheduler

from reactive_chat import (
    ChatClient,
    ChatResponse,
    ConfigurationError,
    Flux,
    OverloadedError,
    Price,
    ToolCall,
    Usage,
    batch,
    chat_model,
    compare,
    hedge,
)
from reactive_chat import operators as chat
from reactive_chat.notebook import Timeline, plot, summary, to_dataframe
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import encode_response
from tests.support.server import Reply

SVG = "{http://www.w3.org/2000/svg}"


def run_in_virtual_time(flux, seconds=1000):
    items, clock = [], TestScheduler()
    flux.subscribe(items.append, items.append, scheduler=clock)
    clock.advance_to(seconds)
    return items


def record_timeline(flux, seconds=1000):
    timeline = Timeline()
    run_in_virtual_time(flux.pipe(timeline.tap("model")), seconds)
    return timeline


def get_labels(timeline):
    return [node.text for node in ElementTree.fromstring(timeline.to_svg()).iter(f"{SVG}text")]


def create_hedged_stream():
    primary = FakeChatModel((1, OverloadedError("Busy", retry_after=2)), (60, "late"), name="a", retries=1)
    return hedge(primary, FakeChatModel("Air scatters light", delay=1, name="b"), after=5).stream("Hi")


def test_taps_are_transparent_and_record_the_terminal_chunk(server):
    server.reply(Reply(*encode_response("Hel", "lo")))
    timeline, model = Timeline(), chat_model("openai:gpt-test", base_url=f"{server.url}/v1", api_key="key")
    texts = model.stream("Hi").pipe(
        timeline.tap("model"),
        chat.skip_empty(),
        timeline.tap("kept"),
        chat.extract_text(),
        timeline.tap("text"),
    )
    assert "Nothing has run yet" in timeline.to_svg()
    assert list(texts) == ["Hel", "lo"]
    request, *stages = repr(timeline).splitlines()
    assert request.startswith("request to openai:gpt-test: ")
    assert stages == [
        "model: 2 text, 1 finish, 1 empty terminal chunk, completed",
        "kept: 2 text, 1 finish, completed",
        "text: 2 text, completed",
    ]


def test_retries_and_cancelled_hedges_are_drawn_without_chunks():
    labels = get_labels(record_timeline(create_hedged_stream()))
    assert {"fake:a", "fake:b", "OverloadedError", "retry 1", "Air", "scatters", "empty"} <= set(labels)
    assert any(label.startswith("out-raced") for label in labels)


def test_marble_positions_match_timestamps():
    timeline = record_timeline(FakeChatModel((2, "a", 4, "b", 2)).stream("Hi"))
    x = {
        node.text: float(node.get("x")) + (0 if node.get("text-anchor") == "middle" else 3.3)
        for node in ElementTree.fromstring(timeline.to_svg()).iter(f"{SVG}text")
    }
    assert (x["a"], x["b"]) == pytest.approx((x["2 s"], x["6 s"]), abs=1)


def test_error_disposal_and_completion_are_recorded():
    failing = FakeChatModel(("Hel", 1, OverloadedError("Busy"))).stream("Hi")
    assert repr(record_timeline(failing)).endswith("model: 1 text, OverloadedError")
    assert repr(record_timeline(failing, 0.5)).splitlines() == [
        "request to fake:fake: running",
        "model: 1 text, running",
    ]
    assert "Hel" in get_labels(record_timeline(failing, 0.5))
    timeline = Timeline()
    run_in_virtual_time(failing.pipe(timeline.tap("before"), ops.take(1), timeline.tap("after")))
    request, *stages = repr(timeline).splitlines()
    assert "stopped" in request and stages == ["before: 1 text, disposed", "after: 1 text, completed"]


def test_tool_rounds_share_a_row():
    def weather() -> str:
        return "mild"

    model = FakeChatModel(ToolCall("1", "function", "weather"), "It is mild.", delay=0.05)
    timeline = Timeline()
    ChatClient(model, tools=[weather]).prompt("Hi").stream().chat_response().pipe(timeline.tap("run")).run()
    assert repr(timeline).count("request to") == 2 and get_labels(timeline).count("fake:fake") == 1
    assert "1 tool result" in repr(timeline)


@pytest.mark.parametrize("text", ["<script>x</script>", '"><img src=x>', "]]>&amp;", "a\0\x1b\ud800\uffff"])
def test_labels_are_escaped(text):
    timeline = Timeline()
    run_in_virtual_time(Flux.wrap(reactivex.timer(1)).pipe(ops.map(lambda _: text), timeline.tap(text)))
    assert get_labels(timeline).count("".join(c if c.isprintable() else "�" for c in text)) == 2
    html = timeline._repr_html_()
    assert html.count("<") == 1 and html.count('"') == 4
    assert b64decode(html.split("base64,")[1][:-2]).decode() == timeline.to_svg()


def test_long_run_is_downsampled_with_exact_counts():
    timeline = record_timeline(Flux.wrap(reactivex.from_iterable(["word " * 50, Usage(1, 2)] * 15_000)))
    assert repr(timeline) == "model: 15000 text, 15000 usage, completed"
    assert len(timeline.to_svg()) < 80_000


def test_rows_over_the_limit_are_omitted_with_a_note():
    timeline, model = Timeline(), FakeChatModel("Hi")
    rows = list(batch(range(100), lambda _: model.stream("Hi").pipe(timeline.tap("row")), progress=False))
    assert [row.value.text for row in rows] == ["Hi"] * 100
    assert "Not shown: 76 more subscriptions, 76 more requests" in get_labels(timeline)


def test_tap_requires_a_name():
    with pytest.raises(ConfigurationError, match="name must be a str"):
        FakeChatModel("Hi").stream("Hi").pipe(Timeline().tap)


def test_labels_do_not_overlap_and_follow_the_browser_theme(browser):
    page, backgrounds = browser.new_page(), set()
    dense_model = FakeChatModel(
        ("天空是蓝色的" * 30, 1, *["word "] * 9, 0.1, "end"), name="long" * 40, delay=0.1
    )
    for theme, flux in {"light": create_hedged_stream(), "dark": dense_model.stream("Hi")}.items():
        page.emulate_media(color_scheme=theme)
        page.set_content(record_timeline(flux).to_svg())
        backgrounds.add(page.evaluate("getComputedStyle(document.querySelector('svg > rect')).fill"))
        boxes = page.evaluate(
            "[...document.querySelectorAll('text')].map(t => t.getBBox()).map(b => [b.y, b.x, b.width])"
        )
        assert all(0 <= x <= 880 - width for _, x, width in boxes)
        rows = [(round(y / 4), x, width) for y, x, width in boxes]
        assert not [(a, b) for a in rows for b in rows if a[0] == b[0] and a[1] < b[1] < a[1] + a[2]]
    assert backgrounds == {"rgb(255, 255, 255)", "rgb(13, 17, 23)"}


def test_to_dataframe_has_one_row_per_chunk():
    table = to_dataframe(FakeChatModel(("Hel", "lo", Usage(3, 2))).stream("Hi"))
    assert list(table["kind"]) == ["text", "text", "finish", "empty terminal chunk"]
    assert "".join(table["text"]) == "Hello" and table["seconds"].is_monotonic_increasing
    assert list(table["total_tokens"].fillna(-1)) == [-1, -1, 5, 5]
    assert to_dataframe([]).empty and "seconds" not in to_dataframe([ChatResponse()])


def test_chunks_before_an_error_are_kept():
    flux = FakeChatModel(("Hel", OverloadedError("Busy"))).stream("Hi")
    assert list(to_dataframe(flux)["kind"]) == ["text", "error"]
    (row,) = summary(flux).itertuples()
    assert row.text == "Hel" and isinstance(row.error, OverloadedError)


def test_tables_reject_invalid_input():
    with pytest.raises(TypeError, match="chat_response"):
        to_dataframe(FakeChatModel("Hi").stream("Hi").pipe(chat.extract_text()))
    with pytest.raises(ConfigurationError, match="its to_dataframe"):
        summary(batch(["Hi"], FakeChatModel("Hi").stream))
    with pytest.raises(ConfigurationError, match="at least one"):
        plot([])


@pytest.fixture
def table():
    models = {
        "priced": FakeChatModel((2, "a", 4, "b", Usage(1000, 41)), name="priced"),
        "free": FakeChatModel((1, "in one piece", Usage(10, 3)), name="free"),
        "$no^price_$": FakeChatModel((1, "a", 2, "b", Usage(10, 111, reasoning_tokens=100))),
        "down": FakeChatModel(OverloadedError("Busy"), name="priced"),
    }
    prices = {"fake:priced": Price(2, 1000), "fake:free": Price(0, 0)}
    return summary(run_in_virtual_time(compare(models, "Hi")), prices).loc[list(models)]


def test_summary_leaves_unknown_metrics_missing(table):
    metrics = table[["first_content", "tokens_per_second", "cost"]].to_numpy().ravel()
    nan = math.nan
    assert list(metrics) == pytest.approx([2, 10, 0.043, 1, nan, 0, 1, 5, nan, nan, nan, nan], nan_ok=True)


def test_summary_accepts_aggregated_responses():
    model = FakeChatModel("One", "Two")
    first, second = model.call("Hi"), model.call("Hi")
    assert list(summary([first, second])["text"]) == ["One", "Two"]
    assert summary({"a": first, "b": second})["text"].to_dict() == {"a": "One", "b": "Two"}


def test_plot_never_shows_an_unknown_cost_as_zero(table):
    figure = plot(table)
    figure.savefig(io.BytesIO())
    cost = figure.axes[2]
    assert [text.get_text() for text in cost.texts] == ["$0.043", "$0", "unknown", "failed"]
    assert [bar.get_width() for bar in cost.patches] == [0.043, 0]
