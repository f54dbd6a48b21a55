"""Operators that stop a stream, coalesce its items or map them concurrently."""

import asyncio
import threading

import pytest
import reactivex as rx
from hypothesis import given
from hypothesis import strategies as st
from reactivex.subject import Subject
from reactivex.testing import TestScheduler

from reactive_chat import ConfigurationError, Flux, InvalidDataError, Reasoning, Text, ToolCall, Usage
from reactive_chat import operators as chat
from tests.operators.test_operators import make_chunk
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response, encode_usage
from tests.support.server import HANG, Reply, wait_until


def apply_operators(items, *operators):
    return list(Flux.wrap(rx.from_iterable(items)).pipe(*operators))


def aggregate_chunks(chunks):
    return apply_operators(chunks, chat.aggregate())[0]


def get_finish_reasons(chunks):
    return [g.metadata.finish_reason for c in chunks for g in c.generations if g.metadata.finish_reason]


def subscribe_to_subject(operator, scheduler=None):
    source, received = Subject(), []
    Flux.wrap(source).pipe(operator).subscribe(
        received.append,
        received.append,
        lambda: received.append("end"),
        scheduler=scheduler or TestScheduler(),
    )
    return source, received


def make_subject_signal():
    signal = Subject()
    return signal, lambda: signal.on_next(None)


def make_event_signal(event_type):
    signal = event_type()
    return signal, signal.set


parametrize_signals = pytest.mark.parametrize(
    "make_signal",
    [
        make_subject_signal,
        lambda: make_event_signal(threading.Event),
        lambda: make_event_signal(asyncio.Event),
    ],
)


@parametrize_signals
def test_stop_when_closes_the_socket_while_the_consumer_is_blocked(server, make_signal):
    server.reply(Reply(encode_event("Hello there"), HANG))
    (signal, trigger_signal), chunks = make_signal(), []
    for item in create_mock_model(server).stream("Hi").pipe(chat.stop_when(signal)):
        if not chunks:
            threading.Thread(target=trigger_signal).start()
            assert server.requests[0].client_disconnected.wait(30)
        chunks.append(item)
    assert (aggregate_chunks(chunks).text, get_finish_reasons(chunks), chunks[-1].result) == (
        "Hello there",
        ["cancelled"],
        None,
    )
    token_usage = aggregate_chunks(chunks).metadata.usage
    assert token_usage.estimated and token_usage.prompt_tokens > 0 and token_usage.completion_tokens == 3


@parametrize_signals
def test_stop_when_works_before_the_first_chunk(server, make_signal):
    server.reply(Reply(HANG))

    async def main():
        signal, trigger_signal = make_signal()
        run = asyncio.ensure_future(
            create_mock_model(server).stream("Hi").pipe(chat.stop_when(signal)).to_list()
        )
        await asyncio.to_thread(wait_until, lambda: server.requests)
        trigger_signal()
        return await run

    finishing, terminal = asyncio.run(main())
    assert get_finish_reasons([finishing]) == ["cancelled"] and terminal.metadata == finishing.metadata
    assert finishing.metadata.usage.estimated and finishing.metadata.usage.prompt_tokens > 0
    assert server.requests[0].client_disconnected.wait(30)


def test_stop_when_does_not_subscribe_if_the_signal_is_already_set():
    subscribed, set_event = [], threading.Event()
    set_event.set()
    source = Flux.wrap(rx.defer(lambda _: subscribed.append(1) or rx.never()))
    for signal in (set_event, rx.just(1)):
        chunks = list(source.pipe(chat.stop_when(signal)))
        assert get_finish_reasons(chunks) == ["cancelled"] and chunks[-1].metadata.usage.total_tokens == 0
    assert not subscribed


def test_stop_when_does_not_start_a_thread_per_subscription():
    stream = Flux.wrap(rx.never()).pipe(chat.stop_when(signal := threading.Event()))
    initial_thread_count, completions = threading.active_count(), []
    for _ in range(200):
        stream.subscribe(on_completed=lambda: completions.append(1))
    assert threading.active_count() < initial_thread_count + 10
    signal.set()
    wait_until(lambda: len(completions) == 200)


@pytest.mark.parametrize("finish", ["stop", "tool_calls"])
def test_stop_when_at_the_finishing_chunk_adds_no_second_finish_reason(server, finish):
    server.reply(Reply(*encode_response("Hi", finish=finish)))
    signal = Subject()
    stream = create_mock_model(server).stream("Hi").pipe(chat.stop_when(signal))
    chunks = list(stream.do_action(lambda item: get_finish_reasons([item]) and signal.on_next(1)))
    assert get_finish_reasons(chunks) == [finish] and [c.result is None for c in chunks] == [
        False,
        False,
        True,
    ]
    assert aggregate_chunks(chunks).metadata.usage == Usage(5, 1)


@pytest.mark.parametrize(("second_round_text", "expected_total_tokens"), [("", 15), ("12345678", 37)])
def test_stop_when_after_a_tool_round_counts_each_request_once(second_round_text, expected_total_tokens):
    source, received = subscribe_to_subject(chat.stop_when(signal := Subject()))
    source.on_next(make_chunk([ToolCall("1")], "tool_calls", run_id="r", request_id="1", usage=Usage(10, 5)))
    if second_round_text:
        source.on_next(make_chunk(second_round_text, run_id="r", request_id="2", prompt_estimate=20))
    signal.on_next(1)
    response = aggregate_chunks(received[:-1])
    assert response.result.metadata.finish_reason == "cancelled"
    assert response.metadata.usage.total_tokens == expected_total_tokens


def test_stop_when_finishes_every_open_run_and_candidate():
    source, received = subscribe_to_subject(chat.stop_when(signal := Subject()))
    for item in [
        make_chunk("a", run_id="a"),
        make_chunk("b", index=1, run_id="a"),
        make_chunk("c", run_id="b"),
    ]:
        source.on_next(item)
    source.on_next(make_chunk("d", "stop", run_id="c"))
    source.on_next(make_chunk(run_id="c"))
    signal.on_next(1)
    responses = apply_operators(received[:-1], chat.aggregate_each())
    assert [get_finish_reasons([response]) for response in responses] == [
        ["stop"],
        ["cancelled", "cancelled"],
        ["cancelled"],
    ]


def test_stop_at_closes_the_socket(server):
    server.reply(Reply(encode_event("One E"), encode_event("ND two"), HANG))
    chunks = list(create_mock_model(server).stream("Hi").pipe(chat.stop_at("END")))
    assert (aggregate_chunks(chunks).text, get_finish_reasons(chunks), chunks[-1].result) == (
        "One ",
        ["stop"],
        None,
    )
    assert aggregate_chunks(chunks).metadata.usage.estimated and server.requests[0].client_disconnected.wait(
        30
    )


@pytest.mark.parametrize(
    "first_events",
    [[encode_event("b", index=1), encode_event("a!x")], [encode_event("a!x"), encode_event("b", index=1)]],
)
def test_stop_at_waits_for_every_candidate(server, first_events):
    last_events = [
        encode_event(finish="length"),
        encode_event(finish="length", index=1),
        encode_usage(5, 9),
        DONE,
    ]
    server.reply(Reply(*first_events, encode_event("y"), encode_event("c", index=1), *last_events))
    chunks = list(create_mock_model(server).stream("Hi", n=2).pipe(chat.stop_at("!")))
    assert [g.output.text for g in aggregate_chunks(chunks).generations] == ["a", "bc"]
    assert get_finish_reasons(chunks) == ["stop", "length"] and aggregate_chunks(
        chunks
    ).metadata.usage == Usage(5, 9)


def test_stop_at_matches_each_merged_run_separately():
    deltas = [("a", "1E"), ("b", "ND2"), ("a", "ND3"), ("a", "4"), ("b", "5END6"), ("b", "7")]
    chunks = [make_chunk(text, run_id=run) for run, text in deltas]
    responses = apply_operators(chunks, chat.stop_at("END"), chat.aggregate_each())
    assert sorted((response.text, *get_finish_reasons([response])) for response in responses) == [
        ("1", "stop"),
        ("ND25", "stop"),
    ]


@given(
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_stop_at_is_independent_of_chunk_boundaries(deltas, stop_strings, as_parts, is_complete):
    text = "".join(deltas)
    match_indexes = [text.index(string) for string in stop_strings if string in text]
    chunks = [make_chunk([Text(delta)] if as_parts else delta) for delta in deltas]
    result = apply_operators(
        chunks + [make_chunk(finish="length"), make_chunk()] * is_complete, chat.stop_at(*stop_strings)
    )
    assert aggregate_chunks(result).text == text[: min(match_indexes, default=None)]
    assert get_finish_reasons(result) == (["stop"] if match_indexes else ["length"] * is_complete)
    assert sum(item.result is None for item in result) == bool(match_indexes or is_complete)


def test_stop_at_flushes_buffered_text_before_an_error():
    source, received = subscribe_to_subject(chat.stop_at("END"))
    source.on_next(make_chunk("a EN"))
    source.on_error(error := ValueError())
    assert [received[0].text, received[1].text, received[2]] == ["a ", "EN", error]


def test_coalesce_emits_the_first_text_immediately_and_flushes_before_an_error():
    source, received = subscribe_to_subject(chat.coalesce(1), scheduler := TestScheduler())
    for text in "abc":
        source.on_next(text)
    assert received == ["a"]
    scheduler.advance_by(1.0)
    source.on_next("d")
    assert received == ["a", "bc"]
    source.on_error(error := ValueError())
    assert received == ["a", "bc", "d", error]


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 1), st.sampled_from(["x", [Reasoning("y")]])))
)
def test_coalesce_does_not_change_aggregated_responses(steps):
    chunks = [make_chunk(content, index=index, run_id=run) for run, index, content in steps]
    for run in "ab":
        chunks += [make_chunk(finish="stop", run_id=run, usage=Usage(1, 2)), make_chunk(run_id=run)]
    joined = apply_operators(chunks, chat.coalesce(60))
    assert apply_operators(joined, chat.aggregate_each()) == apply_operators(chunks, chat.aggregate_each())
    assert joined[-1] is chunks[-1]


def test_coalesce_joins_chunks():
    assert [c.text for c in apply_operators(map(make_chunk, "abcd"), chat.coalesce(60))] == ["a", "bcd"]


@pytest.mark.parametrize(("ordered", "expected_start_count"), [(True, 6), (False, 20)])
def test_map_async_bounds_concurrency_and_its_reorder_buffer(ordered, expected_start_count):
    running, concurrency_samples, started, start_counts = set(), [], [], []

    async def process_item(n):
        running.add(n)
        started.append(n)
        concurrency_samples.append(len(running))
        async with asyncio.timeout(30):
            while len(started) < (3 if n else expected_start_count):
                await asyncio.sleep(0.001)
        # Item 0 stays pending for longer, so that any call beyond the bound has time to start.
        await asyncio.sleep(0.001 if n else 0.1)
        running.remove(n)
        if n == 0:
            start_counts.append(len(started))
        return n

    results = apply_operators(range(20), chat.map_async(process_item, concurrency=3, ordered=ordered))
    assert max(concurrency_samples) == 3 and sorted(results) == list(range(20))
    assert (results == list(range(20))) is ordered
    assert start_counts == [expected_start_count]


def test_map_async_pauses_upstream_at_its_concurrency_limit_and_cancels_on_disposal(server):
    server.reply(Reply(*encode_response(*"abcdefgh")))
    emitted, started, cancelled = [], [], []

    async def process_item(text):
        started.append(text)
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(text)

    texts = create_mock_model(server).stream("Hi").pipe(chat.extract_text()).do_action(emitted.append)
    subscription = texts.pipe(chat.map_async(process_item, concurrency=2)).subscribe()
    wait_until(lambda: len(started) == 2)
    subscription.dispose()
    wait_until(lambda: len(cancelled) == 2)
    assert emitted == ["a", "b"]


def test_map_async_delivers_earlier_results_before_an_error():
    async def process_item(n):
        await asyncio.sleep(0.02 * n)
        return 2 // n

    received = []
    with pytest.raises(ZeroDivisionError):
        received.extend(Flux.wrap(rx.of(2, 1, 0, 1)).pipe(chat.map_async(process_item)))
    assert received == [1, 2]


def test_extract_reasoning():
    chunks = [
        make_chunk([Reasoning("Hm"), Text("Hi")]),
        make_chunk([Reasoning("No")], index=1),
        make_chunk("!"),
        make_chunk(),
    ]
    assert apply_operators(chunks, chat.extract_reasoning()) == ["Hm"]
    assert apply_operators(chunks, chat.extract_reasoning(1)) == ["No"]


@pytest.mark.parametrize(
    ("make_operator", "arguments"),
    [
        (chat.stop_at, ()),
        (chat.stop_at, ("",)),
        (chat.stop_at, (["a"],)),
        (chat.stop_when, (True,)),
        (chat.coalesce, (-1,)),
        (chat.map_async, (id, 0)),
    ],
)
def test_invalid_arguments_are_rejected_at_construction(make_operator, arguments):
    with pytest.raises(ConfigurationError):
        make_operator(*arguments)


def test_stop_at_rejects_a_text_stream():
    with pytest.raises(InvalidDataError, match="take chunks, got str"):
        apply_operators(["a"], chat.stop_at("b"))
