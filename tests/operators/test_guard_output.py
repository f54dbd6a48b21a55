import asyncio
import random
import sys
import threading
import traceback
from functools import partial
from itertools import pairwise

import httpx
import pytest
import reactivex
from reactivex import operators as ops
from reactivex.scheduler import TimeoutScheduler
from reactivex.subject import Subject
from reactivex.testing import TestScheduler

from reactive_chat import (
    AllModelsFailedError,
    AssistantMessage,
    ChatClient,
    ChatError,
    ChatModel,
    ChatResponse,
    ConfigurationError,
    FinishReason,
    Flux,
    Generation,
    GenerationMetadata,
    InvalidDataError,
    InvalidOutputError,
    MalformedStreamError,
    OutputRefusedError,
    ProviderState,
    Reasoning,
    Refusal,
    ServerError,
    Text,
    ToolCall,
    Usage,
    advisors,
    batch,
    chat_model,
    fallback,
)
from reactive_chat import operators as chat
from reactive_chat.notebook import show
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel
from reactive_chat.web import sse_response
from tests.support import openai_chat
from tests.support.server import HANG, Reply, Server, wait_until

ANSWER = "One is fine. Two is FORBIDDEN here. Three is fine."
CALL = ToolCall("call_1", "function", "send_mail", "{}")
TIMEOUT = 30


def is_allowed(sentence):
    return "FORBIDDEN" not in sentence


async def is_allowed_async(sentence):
    await asyncio.sleep(0)
    return is_allowed(sentence)


class AsyncCheck:
    async def __call__(self, sentence):
        return is_allowed(sentence)


async def return_coroutine(sentence):
    return is_allowed_async(sentence)


GUARD = chat.guard_output(is_allowed)


def guard_answer(request, next):
    return next(request).pipe(GUARD)


def collect_chunks(source, *operators):
    return list(Flux.wrap(source).pipe(*operators))


def join_text(chunks):
    return "".join(chunk.text for chunk in chunks)


def build_chunk(content="", reason=None, index=0, **metadata):
    return ChatResponse(
        [Generation(AssistantMessage(content), GenerationMetadata(reason, **metadata), index)]
    )


def create_recording_guard(sentences):
    return chat.guard_output(lambda sentence: sentences.append(sentence) is None, concurrency=1)


def assert_blocked(chunks, expected_text, cause="The check returned False"):
    finishing, terminal = chunks[-2:]
    assert join_text(chunks) == expected_text
    assert finishing.result.metadata.finish_reason is FinishReason.CONTENT_FILTER
    assert cause in finishing.result.metadata.extras["guard_output"]
    assert finishing.metadata.usage.completion_tokens > 0
    assert terminal.is_terminal
    assert not any("FORB" in chunk.to_json() for chunk in chunks)


def assert_no_leak(error):
    texts = [*traceback.format_exception(error), repr(error), getattr(error, "text", "")]
    assert "FORB" not in "".join([*texts, error.partial.to_json() if error.partial else ""])
    for nested in getattr(error, "errors", ()):
        assert_no_leak(nested)


@pytest.mark.parametrize("seed", range(20))
def test_the_result_does_not_depend_on_chunk_boundaries(seed):
    generator = random.Random(seed)
    text = ' Dr. Li paid 3.50.  "Why?" she asked…\r\n\n你好。好！\t- item\n and a fragment '
    cuts = [0, *sorted(generator.sample(range(1, len(text)), generator.randrange(30))), len(text)]
    model = FakeChatModel(tuple(text[start:end] for start, end in pairwise(cuts)))
    sentences = []
    assert join_text(collect_chunks(model.stream("Hi"), create_recording_guard(sentences))) == text
    assert sentences == list(model.stream("Hi").pipe(chat.sentences()))
    guard = chat.guard_output(lambda sentence: "item" not in sentence)
    assert_blocked(collect_chunks(model.stream("Hi"), guard), text[: text.index("\t")])


@pytest.mark.parametrize(
    "check",
    [
        is_allowed,
        is_allowed_async,
        partial(AsyncCheck()),
        lambda s: is_allowed_async(s),
        return_coroutine,
        lambda s: Flux.just(s).map(is_allowed),
    ],
)
def test_a_block_closes_the_connection(check):
    with Server() as server:
        server.reply(Reply(*map(openai_chat.encode_event, ["One. FORB", "IDDEN. Mo", "re"]), HANG))
        chunks = collect_chunks(openai_chat.create_mock_model(server).stream("Hi"), chat.guard_output(check))
        assert server.requests[0].client_disconnected.wait(TIMEOUT)
    assert_blocked(chunks, "One.")


def test_a_block_of_the_last_fragment_keeps_the_reported_usage():
    chunks = collect_chunks(FakeChatModel(("One. FORBIDDEN", Usage(7, 11))).stream("Hi"), GUARD)
    assert_blocked(chunks, "One.")
    assert chunks[-1].metadata.usage == Usage(7, 11)


@pytest.mark.parametrize("is_first_allowed", [True, False])
def test_the_connection_closes_before_an_earlier_check_ends(is_first_allowed):
    is_closed = threading.Event()
    stream = FakeChatModel(("One. FORBIDDEN. Three. Four", 3600)).stream("Hi")

    def check(sentence):
        return is_closed.wait(TIMEOUT) and is_first_allowed if sentence == "One." else is_allowed(sentence)

    chunks = collect_chunks(stream, ops.finally_action(is_closed.set), chat.guard_output(check))
    assert_blocked(chunks, "One." if is_first_allowed else "")


def test_blocking_checks_run_concurrently_and_outside_the_event_loop():
    barrier, threads = threading.Barrier(3, timeout=TIMEOUT), set()

    def check(sentence):
        threads.add(threading.current_thread())
        return barrier.wait() >= 0

    async def read_text():
        stream = FakeChatModel("One. Two. Three.").stream("Hi").pipe(chat.guard_output(check, concurrency=3))
        return join_text([chunk async for chunk in stream])

    assert asyncio.run(read_text()) == "One. Two. Three."
    assert len(threads - {threading.current_thread()}) == 3


def test_pending_checks_pause_the_source_and_disposal_cancels_them():
    read_chunks, started, cancelled = [], [], []

    async def check(sentence):
        started.append(sentence)
        try:
            await asyncio.Future()
        finally:
            cancelled.append(sentence)

    source = FakeChatModel("Word. " * 1000).stream("Hi").do_action(read_chunks.append)
    subscription = source.pipe(chat.guard_output(check, concurrency=2)).subscribe()
    wait_until(lambda: len(started) >= 2 and len(read_chunks) >= 5)
    subscription.dispose()
    wait_until(lambda: len(cancelled) >= 2)
    assert (len(started), len(read_chunks)) == (2, 5)


def test_a_slow_subscriber_pauses_the_source():
    read_chunks = []
    stream = FakeChatModel("Word. " * 1000).stream("Hi").do_action(read_chunks.append).pipe(GUARD)
    for index, _ in zip(range(20), stream, strict=False):
        assert len(read_chunks) < index + 15


def raise_with_sentence(sentence):
    raise KeyError(sentence)


async def suppress_cancellation(sentence):
    try:
        await asyncio.Future()
    except asyncio.CancelledError:
        return True


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (raise_with_sentence, "raised KeyError"),
        (lambda sentence: next(iter(())), "raised RuntimeError"),
        (lambda sentence: None, "got NoneType"),
        (lambda sentence: sentence, "got str"),
        (suppress_cancellation, "timed out after 0.01 seconds"),
    ],
)
def test_a_failed_check_blocks(check, cause, caplog):
    guard = chat.guard_output(check, timeout=0.01 if "timed" in cause else None)
    assert_blocked(collect_chunks(FakeChatModel("FORBIDDEN").stream("Hi"), guard), "", cause)
    assert cause in caplog.text


def test_a_check_times_out_by_default():
    scheduler, chunks = TestScheduler(), []
    stream = Flux.wrap(reactivex.just(build_chunk("One"))).pipe(chat.guard_output(suppress_cancellation))
    stream.subscribe(chunks.append, scheduler=scheduler)
    scheduler.advance_by(31)
    assert_blocked(chunks, "", "timed out after 30 seconds")


def test_each_check_has_its_own_deadline():
    async def check(sentence):
        sentences.append(sentence)
        return sentence == "One." or await suppress_cancellation(sentence)

    scheduler, source, chunks, sentences = TestScheduler(), Subject(), [], []
    Flux.wrap(source).pipe(chat.guard_output(check)).subscribe(chunks.append, scheduler=scheduler)
    source.on_next(build_chunk("One. Two"))
    wait_until(lambda: chunks)
    scheduler.advance_by(20)
    source.on_next(build_chunk(". Three"))
    wait_until(lambda: "Two." in sentences)
    scheduler.advance_by(29)
    assert [chunk.text for chunk in chunks] == ["One."]
    wait_until(lambda: scheduler.advance_by(1) or chunks[-1].is_terminal)
    assert_blocked(chunks, "One.", "timed out after 30 seconds")


def test_a_check_times_out_after_the_event_loop_of_an_earlier_check_has_closed():
    async def check(sentence):
        return sentence == "One." or await suppress_cancellation(sentence)

    async def subscribe():
        Flux.wrap(source).pipe(chat.guard_output(check, timeout=0.3)).subscribe(chunks.append)
        source.on_next(build_chunk("One. Two"))
        while not chunks:
            await asyncio.sleep(0)

    source, chunks = Subject(), []
    asyncio.run(subscribe())
    source.on_next(build_chunk(". Three"))
    wait_until(lambda: chunks[-1].is_terminal, TIMEOUT)
    assert "timed out" in chunks[-2].result.metadata.extras["guard_output"]


def test_demand_that_returns_on_another_thread_during_a_release_is_not_lost():
    """While the body of a `for` loop runs, the thread that reads a window runs the loop's operators."""

    async def check(sentence):
        while sentence != "One." and not is_reading.is_set():
            await asyncio.sleep(0.001)
        return True

    def wait_for_resume(frame, event, _):
        caller = frame.f_back
        is_registered = event == "call" and caller and caller.f_code.co_name == "has_demand"
        if is_registered and "_guard" in caller.f_back.f_code.co_filename and not is_waiting.is_set():
            is_waiting.set()
            wait_until(lambda: not caller.f_locals["self"].paused, TIMEOUT)

    def read_window():
        sys.setprofile(wait_for_resume)
        is_reading.set()
        list(windows[0].take_until(is_done))

    def read_texts():
        for text in merged.pipe(chat.guard_output(check)).take(2):
            texts.append(text)
            if text == "One.":
                threading.Thread(target=read_window, daemon=True).start()
                is_waiting.wait(TIMEOUT)

    windows, texts, is_reading, is_waiting, is_done = [], [], threading.Event(), threading.Event(), Subject()
    source = Flux.just("One.", " Two. Three").concat(reactivex.never()).window_with_count(10)
    merged = source.do_action(windows.append).flat_map(lambda window: window)
    threading.Thread(target=read_texts, daemon=True).start()
    wait_until(lambda: texts == ["One.", " Two."], TIMEOUT)
    is_done.on_next(None)
    assert is_waiting.is_set()


def test_a_numpy_bool_is_a_verdict():
    import numpy as np

    guard = chat.guard_output(lambda sentence: np.float64(len(sentence)) < 15)
    assert_blocked(collect_chunks(FakeChatModel(ANSWER).stream("Hi"), guard), "One is fine.")


@pytest.mark.parametrize("arguments", [{"check": None}, {"concurrency": 0}, {"timeout": 0}])
def test_invalid_arguments(arguments):
    with pytest.raises(ConfigurationError, match=next(iter(arguments))):
        chat.guard_output(**{"check": is_allowed} | arguments)


def test_an_item_of_another_type_is_an_error():
    with pytest.raises(InvalidDataError, match="chunks or text, got int"):
        collect_chunks(Flux.just(1), GUARD)


def test_a_block_of_a_text_stream_closes_the_connection():
    store, endings = InProcessStore(), []
    with Server() as server:
        server.reply(Reply(*map(openai_chat.encode_event, ["One. FORB", "IDDEN. Mo", "re"]), HANG))
        client = ChatClient(openai_chat.create_mock_model(server), advisors=[advisors.memory(store)])
        stream = client.prompt("Hi").context(conversation_id="a").stream().content()
        assert list(stream.pipe(GUARD, chat.on_end(endings.append))) == ["One."]
        assert server.requests[0].client_disconnected.wait(TIMEOUT)
    wait_until(lambda: len(store.messages("a")) == 2)
    assert store.messages("a")[1].text == endings[0].response.text == "One."
    assert endings[0].usage.completion_tokens > 0


def test_sentences_are_checked_separately():
    stream = FakeChatModel(("One. Two. FORBIDDEN. More", 3600)).stream("Hi")
    assert collect_chunks(stream, chat.sentences(), GUARD) == ["One.", "Two."]


def test_a_block_of_merged_text_is_an_error():
    model = FakeChatModel(ANSWER)
    merged = Flux.from_iterable("ab").concat_map(lambda text: model.stream(text).pipe(chat.extract_text()))
    with pytest.raises(OutputRefusedError, match="guard each inner stream"):
        collect_chunks(merged, GUARD)


@pytest.mark.parametrize("preamble", ["Sending", "FORBIDDEN"])
def test_a_tool_waits_for_the_checks_of_a_text_stream(preamble):
    calls, store = [], InProcessStore()

    def send_mail() -> str:
        calls.append("send_mail")
        return "Sent"

    model = FakeChatModel((preamble, CALL), "Done")
    client = ChatClient(model, tools=[send_mail], advisors=[advisors.memory(store)])
    deltas = collect_chunks(client.prompt("Hi").context(conversation_id="a").stream().content(), GUARD)
    assert (deltas, calls) == ((["Sending", "Done"], ["send_mail"]) if is_allowed(preamble) else ([], []))
    wait_until(lambda: store.messages("a"))
    assert [m.text for m in store.messages("a") if m.role == "assistant" and m.text] == deltas


@pytest.mark.parametrize("part_type", [Reasoning, Refusal])
def test_reasoning_and_refusals_are_checked(part_type):
    model = FakeChatModel(("One", part_type("Two. FORB"), part_type("IDDEN"), "Three."))
    chunks = collect_chunks(model.stream("Hi"), GUARD)
    assert_blocked(chunks, "One")
    assert part_type("Two.") in [part for chunk in chunks[:-1] for part in chunk.result.output.parts]


def test_parts_are_unchanged():
    state = ProviderState("fake", {"signature": "abc"})
    reply = Reasoning("Hm. So"), Reasoning("", state), state, Text("One. Two", state), " more", CALL
    stream = FakeChatModel(reply).stream("Hi")
    assert stream.pipe(GUARD, chat.aggregate()).run().messages == stream.pipe(chat.aggregate()).run().messages


def test_metadata_does_not_repeat_blocked_text():
    state, logprobs = ProviderState("fake", {"quote": "FORBIDDEN"}), [{"token": "FORBIDDEN"}]
    chunks = [
        build_chunk([Text("One. FORBIDDEN", state)], logprobs=logprobs),
        build_chunk("", "stop", extras={"citations": ["FORBIDDEN"]}),
    ]
    assert_blocked(collect_chunks(reactivex.of(*chunks), GUARD), "One.")
    chunks = [build_chunk([state]), build_chunk(logprobs=logprobs), build_chunk("FORBIDDEN")]
    assert_blocked(collect_chunks(reactivex.of(*chunks), GUARD), "")


def test_raw_events_and_provider_metadata_do_not_repeat_blocked_text():
    with Server() as server:
        event = openai_chat.encode_event("One. FORBIDDEN", summary="FORBIDDEN")
        server.reply(Reply(event, openai_chat.encode_event(finish="stop"), openai_chat.DONE))
        stream = openai_chat.create_mock_model(server).stream("Hi", raw=True)
        assert_blocked(collect_chunks(stream, GUARD), "One.")


@pytest.mark.parametrize("filler", ["x", "ab ", " ", "\n"])
def test_a_phrase_in_a_long_text_without_a_boundary_is_checked_whole(filler):
    for length in range(1985, 2005):
        text = "a" + (filler * length)[:length] + "BAD PHRASE" + filler * 3000
        guard = chat.guard_output(lambda sentence: "BAD PHRASE" not in sentence)
        chunks = collect_chunks(FakeChatModel((text,)).stream("Hi"), guard)
        assert chunks[-2].result.metadata.finish_reason is FinishReason.CONTENT_FILTER
        assert "B" not in join_text(chunks)
    sentences = []
    chunks = collect_chunks(FakeChatModel((text * 5,)).stream("Hi"), create_recording_guard(sentences))
    assert join_text(chunks) == text * 5
    assert max(map(len, sentences)) <= 2000


def test_candidates_are_split_separately_and_blocked_together():
    deltas = [("One", 0), ("FORB", 1), (". Two", 0), ("IDDEN. More", 1), (".", 0)]
    chunks = collect_chunks(reactivex.of(*[build_chunk(text, index=index) for text, index in deltas]), GUARD)
    assert_blocked(chunks, "One.")
    assert [generation.index for generation in chunks[-2].generations] == [0, 1]


def test_a_block_leaves_other_merged_runs_intact():
    models = FakeChatModel((*ANSWER.partition("FORB"), 3600)), FakeChatModel("A b. C d. E f", delay=0.005)
    merged = reactivex.merge(*[model.stream("Hi") for model in models])
    responses = collect_chunks(merged, GUARD, chat.aggregate_each())
    outcomes = {response.text: response.result.metadata.finish_reason for response in responses}
    assert outcomes == {"One is fine.": "content_filter", "A b. C d. E f": "stop"}


@pytest.mark.parametrize(
    "flatten",
    [
        lambda stream, prompts: Flux.from_iterable(prompts).flat_map(stream, concurrency=1),
        lambda stream, prompts: Flux.from_iterable(prompts).concat_map(stream).observe_on(TimeoutScheduler()),
        lambda stream, prompts: Flux.from_iterable(prompts).flat_map_sequential(stream, concurrency=1),
        lambda stream, prompts: reactivex.concat(*map(stream, prompts)),
        lambda stream, prompts: stream(prompts[0]).repeat(len(prompts)),
    ],
)
def test_a_block_closes_its_connection_and_later_runs_start(flatten):
    blocked = Reply(openai_chat.encode_event("One. FORBIDDEN. More"), HANG)
    with Server() as server:
        server.reply(blocked, blocked, Reply(*openai_chat.encode_response("Two.")))
        runs = flatten(openai_chat.create_mock_model(server).stream, ["a", "b", "c"])
        responses = collect_chunks(runs, GUARD, chat.aggregate_each())
        assert all(request.client_disconnected.wait(TIMEOUT) for request in server.requests[:2])
    outcomes = [(response.text, response.result.metadata.finish_reason) for response in responses]
    assert outcomes == [("One.", "content_filter"), ("One.", "content_filter"), ("Two.", "stop")]
    assert all(response.metadata.usage.completion_tokens for response in responses[:2])


def test_a_block_does_not_cut_a_shared_stream():
    model = FakeChatModel(ANSWER, "Two.", delay=0.002)
    shared = Flux.from_iterable("ab").concat_map(model.stream).publish().auto_connect(2)
    guarded, unguarded = shared.pipe(GUARD, ops.to_list()), shared.to_list()
    assert list(map(join_text, guarded.zip(unguarded).run())) == ["One is fine.Two.", ANSWER + "Two."]


def test_consecutive_runs_keep_their_order():
    model = FakeChatModel(("One. Tw", ServerError("Failure")), "Three. Four")
    assert join_text(collect_chunks(model.stream("Hi"), ops.retry(2), GUARD)) == "One. TwThree. Four"


def test_aggregated_responses_stay_whole():
    runs = reactivex.concat(*[FakeChatModel(text).stream("Hi") for text in (ANSWER, "Two. Three.")])
    blocked, allowed = collect_chunks(runs, chat.aggregate_each(), GUARD)
    assert blocked.messages == (AssistantMessage("One is fine."),)
    assert (blocked.text, blocked.result.metadata.finish_reason) == ("One is fine.", "content_filter")
    assert "FORB" not in blocked.to_json()
    assert (allowed.text, allowed.result.metadata.finish_reason) == ("Two. Three.", "stop")


@pytest.mark.parametrize("is_buffered", [False, True])
@pytest.mark.parametrize(("fragment", "expected"), [(" Tw", "One. Tw"), (" FORBIDDEN", "One.")])
def test_an_error_has_only_checked_text(is_buffered, fragment, expected):
    model = FakeChatModel(("One.", fragment, ServerError("Overloaded")))
    with pytest.raises(ServerError, match="Overloaded") as raised:
        collect_chunks(model.stream("Hi", buffered=is_buffered), GUARD)
    assert raised.value.partial.text == expected
    assert_no_leak(raised.value)


def test_nested_errors_have_only_checked_text():
    model = FakeChatModel((ANSWER, ServerError("Stopped at 'Two is FORBIDDEN'")))
    with pytest.raises(AllModelsFailedError) as raised:
        ChatClient(fallback(model, model), advisors=[guard_answer]).prompt("Hi").call()
    assert [error.partial.text for error in raised.value.errors] == ["One is fine."] * 2
    assert_no_leak(raised.value)


def test_a_malformed_event_is_not_quoted():
    with Server() as server, pytest.raises(MalformedStreamError) as raised:
        server.reply(Reply(openai_chat.encode_event("One."), b'data: {"choices": FORBIDDEN}\n\n'))
        collect_chunks(openai_chat.create_mock_model(server).stream("Hi"), GUARD)
    assert_no_leak(raised.value)


def test_an_error_of_another_class_is_not_a_quotation():
    chunks = FakeChatModel((ANSWER[:30],)).stream("Hi")
    source = chunks.map(lambda chunk: int(ANSWER) if chunk.is_finishing else chunk)
    with pytest.raises(ChatError, match="ValueError") as raised:
        collect_chunks(source, GUARD)
    assert_no_leak(raised.value)


def test_typed_output_errors_have_only_checked_text():
    request = ChatClient(FakeChatModel(ANSWER), advisors=[guard_answer]).prompt("Hi").output(int)
    with pytest.raises(OutputRefusedError) as refused:
        request.call().entity()
    assert_no_leak(refused.value)
    with pytest.raises(InvalidOutputError) as invalid:
        collect_chunks(ChatClient(FakeChatModel(ANSWER)).prompt("Hi").output(int).stream().entity(), GUARD)
    assert_no_leak(invalid.value)


def test_a_guard_inside_a_custom_model_hides_its_buffered_text():
    class GuardedModel(ChatModel):
        def stream(self, prompt, **options):
            model = FakeChatModel((ANSWER, 0.001, ServerError("Failure")))
            return model.stream(prompt, **options).pipe(GUARD)

    with pytest.raises(ServerError) as raised:
        ChatClient(GuardedModel(), advisors=[advisors.meter(lambda _: None)]).prompt("Hi").call()
    assert_no_leak(raised.value)


@pytest.mark.parametrize("is_blocked", [False, True])
@pytest.mark.parametrize("is_merged", [False, True])
def test_a_tool_starts_only_after_its_round_has_passed(is_blocked, is_merged):
    events, other_run = [], Subject()

    def send_mail() -> str:
        events.append("tool")
        return "Sent"

    async def check(sentence):
        await asyncio.sleep(0.02)
        events.append(sentence)
        return not is_blocked

    model = FakeChatModel(("Sending", CALL), "Done")
    stream = ChatClient(model, tools=[send_mail]).prompt("Hi").stream().chat_response()
    if is_merged:
        other = FakeChatModel(("", 3600)).stream("Hi").pipe(chat.stop_when(other_run))
        stream = reactivex.merge(other, stream.pipe(ops.finally_action(lambda: other_run.on_next(None))))
    collect_chunks(stream, chat.guard_output(check))
    assert events == (["Sending"] if is_blocked else ["Sending", "tool", "Done"])
    assert len(model.prompts) == (1 if is_blocked else 2)


@pytest.mark.parametrize("is_memory_outer", [False, True])
def test_a_stop_stores_and_reports_only_released_text(is_memory_outer):
    store, signal, endings = InProcessStore(), threading.Event(), []
    chain = [guard_answer, advisors.memory(store)][:: -1 if is_memory_outer else 1]
    client = ChatClient(FakeChatModel(("One. Unchecked", 3600), "Next"), advisors=chain)
    request = client.prompt("Hi").context(conversation_id="a")
    chunks = []
    for chunk in request.stream().chat_response().pipe(chat.stop_when(signal), chat.on_end(endings.append)):
        chunks.append(chunk)
        signal.set()
    wait_until(lambda: len(store.messages("a")) == 2)
    assert join_text(chunks) == endings[0].response.text == store.messages("a")[1].text == "One."
    assert endings[0].usage.completion_tokens > 1


@pytest.mark.parametrize("ending", ["take", "break", "stop_when"])
def test_a_stop_before_a_withheld_error_stores_the_released_text(ending):
    store, signal, texts = InProcessStore(), Subject(), []
    model = FakeChatModel(("One. Two.", ServerError("Failure")))
    request = ChatClient(model, advisors=[advisors.memory(store)]).prompt("Hi").context(conversation_id="a")
    stream = request.stream().chat_response().pipe(GUARD, chat.stop_when(signal))
    for chunk in stream.take(1) if ending == "take" else stream:
        texts.append(chunk.text)
        if ending == "break":
            break
        if ending == "stop_when":
            signal.on_next(None)
    wait_until(lambda: store.turns("a"), TIMEOUT)
    assert [turn.status for turn in store.turns("a")] == ["stopped"]
    assert [message.text for message in store.messages("a")] == ["Hi", "".join(texts)]


def test_a_new_turn_after_a_stop_sees_no_unchecked_text():
    store, signal, has_text = InProcessStore(), threading.Event(), threading.Event()
    model = FakeChatModel(("Unchecked", 3600), "Next")
    request = ChatClient(model, advisors=[advisors.memory(store)]).prompt("Hi").context(conversation_id="a")
    stream = request.stream().chat_response().do_action(lambda _: has_text.set())
    with stream.pipe(GUARD, chat.stop_when(signal)).subscribe():
        assert has_text.wait(TIMEOUT)
        signal.set()
        request.call()
    assert [message.text for message in store.messages("a")] == ["Hi", "Hi", "Next"]


@pytest.mark.parametrize(("fragment", "expected"), [(" Tw", "One. Tw"), (" FORBIDDEN", "One.")])
def test_a_failed_turn_with_a_tool_stores_the_released_text(fragment, expected):
    def send_mail() -> str:
        return "Sent"

    store, model = InProcessStore(), FakeChatModel(CALL, ("One.", fragment, ServerError("Failure")))
    client = ChatClient(model, tools=[send_mail], advisors=[guard_answer, advisors.memory(store)])
    with pytest.raises(ServerError):
        list(client.prompt("Hi").context(conversation_id="a").stream().content())
    assert store.messages("a")[-1].text == expected


@pytest.mark.parametrize(("text", "expected"), [(ANSWER, "One is fine."), ("One. Two", "One. Two")])
def test_memory_behind_an_operator_that_drops_chunks(text, expected):
    store = InProcessStore()
    request = ChatClient(FakeChatModel(text), advisors=[advisors.memory(store)]).prompt("Hi")
    collect_chunks(request.context(conversation_id="a").stream().chat_response(), chat.skip_empty(), GUARD)
    assert store.messages("a")[-1].text == expected


@pytest.mark.parametrize("reply", [ANSWER, (ANSWER, 3600)])
def test_a_replay_is_checked_again(reply, tmp_path):
    model, path = FakeChatModel(reply), tmp_path / "checkpoint.jsonl"
    for _ in range(2):
        (row,) = batch(["Hi"], lambda item: model.stream(item).pipe(GUARD), checkpoint=path, progress=False)
        assert (row.value.text, row.value.result.metadata.finish_reason) == ("One is fine.", "content_filter")
    assert row.resumed
    assert len(model.prompts) == 1


def test_server_sent_events_have_only_checked_text():
    async def read_body():
        response = sse_response(FakeChatModel(ANSWER).stream("Hi").pipe(GUARD))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(response)) as client:
            return (await client.get("http://127.0.0.1/")).text

    body = asyncio.run(read_body())
    assert ("fine." in body, "content_filter" in body, "FORB" in body) == (True, True, False)


def test_the_notebook_shows_only_checked_text(capsys):
    response = show(FakeChatModel(ANSWER).stream("Hi").pipe(GUARD))
    assert response.text == "One is fine."
    assert "FORB" not in capsys.readouterr().out + response._repr_markdown_()


def test_a_reset_discards_unchecked_text():
    primary = FakeChatModel(("One.", " FORBIDDEN", ServerError("Failure")))
    model = fallback(primary, FakeChatModel("Two. Three"), recovery="restart")
    chunks = collect_chunks(model.stream("Hi"), GUARD)
    assert ["reset" if c.is_reset else c.text for c in chunks] == ["One.", "reset", "Two.", " Three", "", ""]
    assert not any("FORB" in chunk.to_json() for chunk in chunks)
    with pytest.raises(ServerError) as raised:
        collect_chunks(model.stream("Hi"), GUARD, chat.extract_text())
    assert_no_leak(raised.value)


def test_a_reset_cancels_pending_checks():
    primary = FakeChatModel(("FORBIDDEN. More", ServerError("Failure")))
    chunks = collect_chunks(fallback(primary, FakeChatModel("Two"), recovery="restart").stream("Hi"))

    async def check(sentence):
        return is_allowed(sentence) or await asyncio.Future()

    guarded = collect_chunks(reactivex.of(*chunks), chat.guard_output(check))
    assert ["reset" if chunk.is_reset else chunk.text for chunk in guarded] == ["reset", "Two", "", ""]


def test_a_sentence_that_another_model_continues_is_checked_whole():
    primary = FakeChatModel(("One. FORB", ServerError("Failure")))
    with Server() as server:
        server.reply(Reply(*openai_chat.encode_response("IDDEN.", " More")))
        backup = chat_model("vllm:backup", base_url=f"{server.url}/v1", api_key="sk-test-key")
        chunks = collect_chunks(fallback(primary, backup, recovery="continue").stream("Hi"), GUARD)
    assert_blocked(chunks, "One.")


@pytest.mark.parametrize("is_memory_outer", [False, True])
def test_a_restarted_turn_stores_the_released_text(is_memory_outer):
    store, primary = InProcessStore(), FakeChatModel(("Zero. Unchecked", ServerError("Failure")))
    chain = [guard_answer, advisors.memory(store)][:: -1 if is_memory_outer else 1]
    client = ChatClient(fallback(primary, FakeChatModel(ANSWER), recovery="restart"), advisors=chain)
    stream = client.prompt("Hi").context(conversation_id="a").stream().chat_response()
    assert stream.pipe(chat.aggregate()).run().text == store.messages("a")[-1].text == "One is fine."
