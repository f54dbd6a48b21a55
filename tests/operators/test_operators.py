"""The core operators, on model streams and on synthetic chunks."""

import asyncio
import sys
from contextlib import nullcontext

import pytest
import reactivex as rx
from hypothesis import given
from hypothesis import strategies as st
from reactivex import operators as ops
from reactivex.subject import Subject

from reactive_chat import (
    AssistantMessage,
    AuthenticationError,
    ChatResponse,
    ChatResponseMetadata,
    FinishReason,
    Flux,
    Generation,
    GenerationMetadata,
    InvalidDataError,
    ProviderState,
    Reasoning,
    Status,
    Text,
    ToolCall,
    ToolCallDelta,
    ToolMessage,
    TruncatedStreamError,
    Usage,
)
from reactive_chat import operators as chat
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response, encode_usage
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply, wait_until

OPERATORS = {name: getattr(chat, name) for name in ("skip_empty", "extract_text", "accumulate_usage")} | {
    "detect_finish_reason": chat.detect_finish_reason,
    "aggregate": chat.aggregate,
    "aggregate_each": chat.aggregate_each,
    "on_end": lambda: chat.on_end(id),
}
parametrize_operators = pytest.mark.parametrize("make_operator", OPERATORS.values(), ids=OPERATORS)


def make_chunk(content=None, finish=None, index=0, **metadata):
    """Build a chunk. It has no generation if both `content` and `finish` are empty."""
    generation = Generation(AssistantMessage(content or ""), GenerationMetadata(finish), index)
    return ChatResponse([generation] if content or finish else [], ChatResponseMetadata(**metadata))


def make_run(suffix, *texts):
    """Build the chunks of one run, with cumulative usage and a response id that all runs share."""
    ids = {"id": "same", "run_id": f"run{suffix}", "request_id": f"req{suffix}"}
    deltas = [make_chunk(text, usage=Usage(5, n), **ids) for n, text in enumerate(texts)]
    return [
        *deltas,
        *(make_chunk(None, finish, usage=Usage(5, len(texts)), **ids) for finish in ("stop", None)),
    ]


def apply_operators(chunks, *operators):
    return list(rx.from_iterable(chunks).pipe(*operators))


def stream_reply(server, *steps, **options):
    return create_mock_model(server.reply(Reply(*steps)), retries=0).stream("Hi", **options)


class TestEveryOperator:
    @parametrize_operators
    def test_returns_a_flux_with_separate_state_per_subscription(self, make_operator):
        flux = rx.from_iterable(make_run(1, "a", "b")).pipe(make_operator())
        assert isinstance(flux, Flux)
        assert list(flux) == list(flux) != []

    @parametrize_operators
    def test_propagates_errors(self, make_operator):
        with pytest.raises(KeyError):
            list(rx.concat(rx.just(make_chunk("a")), rx.throw(KeyError())).pipe(make_operator()))

    @parametrize_operators
    def test_propagates_disposal(self, make_operator):
        source = Subject()
        subscription = source.pipe(make_operator()).subscribe()
        assert source.observers
        subscription.dispose()
        assert not source.observers

    @parametrize_operators
    def test_text_is_an_error_except_for_on_end(self, make_operator, request):
        with (
            nullcontext()
            if "on_end" in request.node.callspec.id
            else pytest.raises((AttributeError, TypeError, InvalidDataError))
        ):
            assert apply_operators(["text"], make_operator()) == ["text"]

    def test_generation_without_output_is_ignored(self):
        chunks = [ChatResponse([Generation(None)]), make_chunk("a")]
        assert apply_operators(chunks, chat.skip_empty()) == chunks[1:]
        assert apply_operators(chunks, chat.on_end(id), chat.extract_text()) == ["a"]
        assert apply_operators(chunks, chat.aggregate())[0].text == "a"


class TestModelStreams:
    @pytest.mark.parametrize(
        "upstream_operators", [(), (chat.skip_empty(),)], ids=["plain", "after skip_empty"]
    )
    def test_text_usage_and_finish_reason(self, server, upstream_operators):
        flux = stream_reply(server, *encode_response(" a", "\n", "b ", finish="length")).pipe(
            *upstream_operators
        )
        assert list(flux.pipe(chat.extract_text())) == [" a", "\n", "b "]
        assert list(flux.pipe(chat.accumulate_usage())) == [Usage(5, 3, 8)]
        assert list(flux.pipe(chat.detect_finish_reason())) == [FinishReason.length]
        for aggregator in (chat.aggregate(), chat.aggregate_each()):
            (response,) = flux.pipe(aggregator)
            assert (response.text, response.metadata.usage) == (" a\nb ", Usage(5, 3))
            assert response.messages == (AssistantMessage(" a\nb "),)

    def test_skip_empty_drops_only_the_terminal_chunk(self, server):
        chunks = list(stream_reply(server, *encode_response("a")))
        assert chunks[-1].result is None
        assert apply_operators(chunks, chat.skip_empty()) == chunks[:-1]

    def test_candidates_are_processed_separately(self, server):
        steps = (
            encode_event("b", index=1),
            encode_event("a"),
            encode_event("B", "length", 1),
            encode_event("A", "stop"),
            encode_usage(),
            DONE,
        )
        flux = stream_reply(server, *steps, n=2)
        assert ["".join(flux.pipe(chat.extract_text(index))) for index in range(3)] == ["aA", "bB", ""]
        assert list(flux.pipe(chat.detect_finish_reason())) == ["stop", "length"]
        assert [g.output.text for g in flux.pipe(chat.aggregate()).run().generations] == ["aA", "bB"]

    def test_merged_runs_with_the_same_response_id(self, server):
        endings = []
        merged = rx.merge(*[stream_reply(server, *encode_response("a", "b"))] * 5)
        assert merged.pipe(chat.on_end(endings.append), chat.accumulate_usage()).run() == Usage(25, 10)
        assert [ending.usage for ending in endings] == [Usage(25, 10)]
        assert [response.text for response in merged.pipe(chat.aggregate_each())] == ["ab"] * 5
        with pytest.raises(InvalidDataError, match="aggregate_each"):
            merged.pipe(chat.aggregate()).run()

    def test_switch_latest_closes_the_previous_run_and_keeps_its_usage(self, server):
        model = create_mock_model(
            server.reply(Reply(encode_usage(7, 1), encode_event("a"), HANG), Reply(*encode_response("b")))
        )
        prompts, totals = Subject(), []
        switched = prompts.pipe(ops.map(model.stream), ops.switch_latest(), chat.accumulate_usage())
        with switched.subscribe(totals.append):
            prompts.on_next("first")
            wait_until(lambda: totals)
            prompts.on_next("second")
            wait_until(lambda: totals == [Usage(7, 1), Usage(12, 2)])
        assert server.requests[0].client_disconnected.wait(30)


class TestSyntheticChunks:
    @given(
        st.lists(st.lists(st.text(min_size=1, max_size=3), max_size=4), min_size=1, max_size=5), st.randoms()
    )
    def test_any_interleaving_of_runs_gives_the_same_results(self, answers, random):
        runs, endings = [make_run(n, *texts) for n, texts in enumerate(answers)], []
        iterators = [iterator for run in runs for iterator in [iter(run)] * len(run)]
        random.shuffle(iterators)
        merged = list(map(next, iterators))
        total = Usage(5 * len(answers), sum(map(len, answers)))
        totals = apply_operators(merged, chat.on_end(endings.append), chat.accumulate_usage())
        assert totals[-1] == endings[0].usage == total
        assert len(set(totals)) == len(totals)
        assert apply_operators(merged, chat.skip_empty(), chat.accumulate_usage()) == totals
        assert apply_operators(merged, chat.detect_finish_reason()) == ["stop"] * len(runs)
        texts_by_run_id = {
            response.metadata.run_id: response.text
            for response in apply_operators(merged, chat.aggregate_each())
        }
        assert texts_by_run_id == {f"run{n}": "".join(texts) for n, texts in enumerate(answers)}

    @given(st.lists(st.tuples(st.sampled_from([str, Text, Reasoning]), st.text(max_size=3))))
    def test_aggregate_joins_deltas_and_is_idempotent(self, deltas):
        chunks = [make_chunk([kind(text)]) for kind, text in deltas] + [make_chunk(finish="stop")]
        (response,) = apply_operators(chunks, chat.aggregate())
        assert response.text == "".join(apply_operators(chunks, chat.extract_text()))
        assert response.text == "".join(text for kind, text in deltas if kind is not Reasoning)
        assert response.result.output.reasoning == "".join(text for kind, text in deltas if kind is Reasoning)
        assert apply_operators([response], chat.aggregate()) == [response]

    @pytest.mark.parametrize(
        ("chunks", "expected_totals"),
        [
            ([make_chunk("a")], []),
            (
                [
                    make_chunk("a", usage=Usage(5, 1)),
                    make_chunk("b", usage=Usage(5, 2)),
                    make_chunk(usage=Usage(5, 2)),
                ],
                [6, 7],
            ),
            ([make_chunk("a", "stop"), make_chunk(usage=Usage(5, 2))] * 2, [7, 14]),
            ([make_chunk("a", "stop", usage=Usage(5, 2))] * 2, [7, 14]),
            ([make_chunk("a", id=name, usage=Usage(5, n)) for n in (1, 2) for name in "xy"], [6, 12, 13, 14]),
            ([make_chunk("a", usage=Usage(5)), make_chunk("b", usage=Usage(None, 2))], [None, 7]),
            (
                [
                    make_chunk("a", id="x", usage=Usage(5)),
                    make_chunk("a", id="y", usage=Usage(None, 2)),
                    make_chunk("a", id="x", usage=Usage(5, 1)),
                    make_chunk("a", id="y", usage=Usage(3, 2)),
                ],
                [11],
            ),
        ],
        ids=["none", "cumulative", "trailing", "aggregated", "by response id", "partial", "merged partial"],
    )
    def test_usage_without_run_or_request_ids(self, chunks, expected_totals):
        actual_totals = [total.total_tokens for total in apply_operators(chunks, chat.accumulate_usage())]
        assert actual_totals[-len(expected_totals) :] == expected_totals

    @pytest.mark.parametrize("texts", [(), ("a",)])
    def test_merging_1000_runs_counts_each_request_once(self, texts):
        interleaved = [
            item for step in zip(*[make_run(n, *texts) for n in range(1000)], strict=True) for item in step
        ]
        assert apply_operators(interleaved, chat.accumulate_usage())[-1].prompt_tokens == 5000

    def test_a_repeated_finish_reason_is_emitted_once(self):
        chunks = [make_chunk("a", "stop"), make_chunk(finish="stop"), make_chunk(), make_chunk("b", "stop")]
        assert apply_operators(chunks, chat.detect_finish_reason()) == ["stop", "stop"]

    def test_aggregate_preserves_provider_state_and_complete_and_truncated_tool_calls(self):
        state, call = ProviderState("origin", {"signature": "s"}), ToolCall("1", "function", "f", "{}")
        parts = [Reasoning("h"), Reasoning("m", state), "a", ToolCallDelta(0, "1", "f", "{")]
        parts += [ToolCallDelta(1, "2", "g", '{"x'), ToolCallDelta(0, arguments="}"), call]
        (response,) = apply_operators([make_chunk([part]) for part in parts], chat.aggregate())
        expected = Reasoning("hm", state), Text("a"), call, ToolCallDelta(1, "2", "g", '{"x')
        assert response.result.output.content == expected

    def test_aggregate_after_a_tool_round(self):
        call, result = ToolCall("1", "function", "f"), ToolMessage("42", "1")
        first = make_chunk([call], "tool_calls", run_id="r", request_id="1", usage=Usage(5, 1))
        results = ChatResponse([Generation(AssistantMessage())], first.metadata, [result])
        last = make_chunk("done", "stop", run_id="r", request_id="2", usage=Usage(9, 2))
        (response,) = apply_operators([first, results, last], chat.aggregate())
        assert (response.text, response.metadata.usage, response.tool_results) == (
            "done",
            Usage(14, 3),
            (result,),
        )
        assert response.messages == (AssistantMessage([call]), result, AssistantMessage("done"))
        assert apply_operators([response], chat.aggregate()) == [response]

    def test_aggregate_attaches_the_partial_response_to_an_error(self):
        with pytest.raises(TruncatedStreamError) as exc_info:
            rx.concat(rx.just(make_chunk("a")), rx.throw(TruncatedStreamError())).pipe(chat.aggregate()).run()
        assert exc_info.value.partial.text == "a"

    def test_aggregate_each_emits_no_response_for_trailing_empty_chunks(self):
        chunks = [make_chunk("a", "stop"), make_chunk(usage=Usage(5, 1)), make_chunk(usage=Usage(5, 1))]
        assert [response.text for response in apply_operators(chunks, chat.aggregate_each())] == ["a"]

    @pytest.mark.parametrize("name", ["accumulate_usage", "detect_finish_reason", "aggregate_each", "on_end"])
    @pytest.mark.parametrize(
        ("switched", "warmup_count"), [(False, 500), (True, 17_000)], ids=["ended", "switched"]
    )
    def test_infinite_stream_uses_bounded_memory(self, name, switched, warmup_count):
        source, block_counts, errors = Subject(), [], []
        with source.pipe(OPERATORS[name]()).subscribe(on_error=errors.append):
            for run_numbers in (range(warmup_count), range(warmup_count, warmup_count + 2000)):
                for n in run_numbers:
                    ids = {"run_id": f"run{n}", "request_id": f"req{n}", "usage": Usage(5, 1)}
                    source.on_next(make_chunk("a", None if switched else "stop", **ids))
                    if not switched:
                        source.on_next(make_chunk(**ids))
                block_counts.append(sys.getallocatedblocks())
        assert not errors
        assert block_counts[1] - block_counts[0] < 1000


class TestOnEnd:
    @pytest.mark.parametrize("is_async", [False, True])
    @pytest.mark.parametrize(
        ("steps", "take_count", "status", "estimated"),
        [
            (encode_response("abc"), 9, Status.COMPLETED, False),
            ([encode_event("abc", "stop"), DONE], 9, Status.COMPLETED, True),
            ([encode_event("abc"), TRUNCATE], 9, Status.ERROR, True),
            ([encode_event("abc"), HANG], 1, Status.CANCELLED, True),
        ],
    )
    def test_callback_is_called_once_with_the_received_response(
        self, server, steps, take_count, status, estimated, is_async
    ):
        endings = []

        async def record_ending(ending):
            await asyncio.sleep(0.01)
            endings.append(ending)

        flux = stream_reply(server, *steps).pipe(chat.on_end(record_ending if is_async else endings.append))
        list(flux.take(take_count).catch(rx.empty()))
        if status is Status.CANCELLED:
            wait_until(lambda: endings)
        (ending,) = endings
        assert (ending.status, ending.response.text, ending.usage.estimated) == (status, "abc", estimated)
        assert ending.usage.prompt_tokens > 0 and ending.usage.completion_tokens > 0
        assert isinstance(ending.error, TruncatedStreamError) == (status is Status.ERROR)
        assert (ending.response.metadata.usage is None) == (status is Status.COMPLETED and estimated)

    def test_disposal_before_the_first_chunk_counts_prompt_tokens(self, server):
        endings = []
        with stream_reply(server, HANG).pipe(chat.on_end(endings.append)).subscribe():
            wait_until(lambda: server.requests)
        wait_until(lambda: endings)
        assert endings[0].usage.estimated and endings[0].usage.prompt_tokens > 0

    def test_rejected_request_counts_no_tokens(self, server):
        endings, model = (
            [],
            create_mock_model(server.reply(build_json_reply({"error": {"message": "No"}}, 401))),
        )
        with pytest.raises(AuthenticationError):
            model.stream("Hi").pipe(chat.on_end(endings.append)).run()
        assert not endings[0].usage.total_tokens

    def test_usage_of_synthetic_runs_equals_accumulate_usage(self):
        endings, chunks = [], [make_chunk("a", "stop", id=name, usage=Usage(5, 1)) for name in "xy"]
        assert (
            apply_operators(chunks, chat.on_end(endings.append), chat.accumulate_usage())[-1]
            == endings[0].usage
        )

    def test_callback_exception_fails_the_stream_but_does_not_replace_its_error(self, caplog):
        with pytest.raises(ZeroDivisionError):
            apply_operators([make_chunk("a")], chat.on_end(lambda _: 1 / 0))
        assert not caplog.records
        with pytest.raises(KeyError):
            rx.throw(KeyError()).pipe(chat.on_end(lambda _: 1 / 0)).run()
        assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]

    def test_async_callback_completes_despite_cancellation_and_loop_shutdown(self, server):
        endings = []

        async def record_ending(ending):
            await asyncio.sleep(0.02)
            endings.append(ending.status)

        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(stream_reply(server, HANG).pipe(chat.on_end(record_ending)), 0.05))
        assert endings == [Status.CANCELLED]


def test_aggregate_each_after_skip_empty_emits_finished_runs_before_an_error():
    chunks, signals = [*make_run(1, "a", "b"), make_run(2, "c")[0]], []
    source = rx.concat(rx.from_iterable(chunks), rx.throw(error := ValueError()))
    source.pipe(chat.skip_empty(), chat.aggregate_each(), ops.pluck_attr("text")).subscribe(
        signals.append, signals.append
    )
    assert signals == ["ab", error]
