"""Memory, tools, approval, output, budget, telemetry, composite models and stops combined, per protocol."""

import asyncio
import threading
from dataclasses import dataclass

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from reactive_chat import ChatClient, ChatError, PendingCallsError, fallback, hedge, tool
from reactive_chat import operators as chat
from reactive_chat.advisors import budget, memory, meter, telemetry
from reactive_chat.stores import SQLiteStore
from tests.support.protocols import every_protocol, model_for, reply_in
from tests.support.server import HANG, TRUNCATE, Reply, Server, build_json_reply, wait_until

PROTOCOLS = every_protocol()
pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.PREFIX)
LOOKUP_CALL, PAY_CALL = ("l", "look_up", {"order": 7}), ("p", "pay", {"order": 7})
CONSUMERS = {
    "call": lambda request: request.call().entity(),
    "acall": lambda request: asyncio.run(request.acall()).entity(),
    "stream": lambda request: request.stream().entity().run(),
}


@dataclass
class Receipt:
    total: int


class App:
    def __init__(self, path):
        def look_up(order: int) -> str:
            self.executed_tools.append("look_up")
            return "code hunter2"

        @tool(needs_approval=True)
        def pay(order: int) -> str:
            self.executed_tools.append("pay")
            return "paid"

        self.executed_tools, self.meter_records, self.spans, self.tools = (
            [],
            [],
            InMemorySpanExporter(),
            [look_up, pay],
        )
        self.store, tracer_provider = SQLiteStore(path), TracerProvider(shutdown_on_exit=False)
        tracer_provider.add_span_processor(SimpleSpanProcessor(self.spans))
        self.budget = budget(tokens=10**6, store=self.store)
        telemetry_advisor = telemetry(tracer_provider=tracer_provider)
        self.advisors = [telemetry_advisor, memory(self.store), self.budget, meter(self.meter_records.append)]

    def make_request(self, model):
        client = ChatClient(model, system="Be brief.", tools=self.tools, advisors=self.advisors)
        return client.prompt().context(conversation_id="a")

    def assert_accounting(self, request_count):
        def get_request_counts():
            spans = [span for span in self.spans.get_finished_spans() if span.name.startswith("chat")]
            return self.budget.spent().requests, len(self.meter_records), len(spans)

        wait_until(lambda: get_request_counts() == (request_count,) * 3, 20)
        spend = self.budget.spent()
        assert (spend.tokens, spend.reserved) == (
            sum(record.usage.total_tokens for record in self.meter_records),
            0,
        )


@pytest.fixture
def app(tmp_path):
    return App(tmp_path / "app.db")


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_typed_output_after_approval_and_an_output_retry(app, server, protocol, consumer):
    answers = (
        protocol.tool_answer(LOOKUP_CALL, PAY_CALL),
        protocol.answer("No"),
        protocol.answer('{"total"', ": 7}"),
    )
    server.reply(*[reply_in(protocol, *events) for events in answers])
    with Server() as failing_server:
        failing_server.reply(build_json_reply({"error": {"message": "Down"}}, status=500))
        model = fallback(
            model_for(protocol, failing_server, retries=0), model_for(protocol, server), failures=9
        )
        request = app.make_request(model).output(Receipt)
        with pytest.raises(PendingCallsError) as exc_info:
            CONSUMERS[consumer](request.user("Pay"))
        assert CONSUMERS[consumer](request.approve(*exc_info.value.partial.pending_calls)) == Receipt(7)
    assert app.executed_tools == ["look_up", "pay"]
    assert [m.text for m in app.store.messages("a")] == ["Pay", "", "code hunter2", "paid", '{"total": 7}']
    for sent_request in server.requests:
        protocol.check_request(sent_request)
    app.assert_accounting(6)


def test_stopped_hedge_with_tools_and_redaction(app, server, protocol):
    text_events = protocol.answer("It is hun", "ter2. EN", "D more", "never", "sent")

    def emit_after_primary_request(round_number, events):
        # A hedged request that loses before it is sent is not metered, so wait until it arrives.
        wait_until(lambda: len(idle_server.requests) >= round_number, 20)
        yield from events

    rounds = (
        emit_after_primary_request(1, protocol.tool_answer(LOOKUP_CALL)),
        emit_after_primary_request(2, text_events),
    )
    server.reply(*[reply_in(protocol, events) for events in rounds])
    with Server() as idle_server:
        idle_server.reply(Reply(HANG))
        request = app.make_request(
            hedge(model_for(protocol, idle_server), model_for(protocol, server), after=0.05)
        )
        redacted_request = request.advisors(lambda request, next: next(request).pipe(chat.redact("hunter2")))
        chunks = redacted_request.user("Look").stream().chat_response()
        delivered = "".join(chunks.pipe(chat.stop_at("END"), chat.extract_text()))
        assert delivered == "It is [REDACTED]. "
        assert [m.text for m in app.store.messages("a")] == ["Look", "", "code [REDACTED]", delivered]
        app.assert_accounting(4)


def test_every_protocol_accepts_history_with_stopped_and_failed_turns(app, server, protocol):
    request, call_events = (
        app.make_request(model_for(protocol, server, retries=0)),
        protocol.tool_answer(LOOKUP_CALL),
    )
    text_events = protocol.answer(" ", "It is", " late")

    def stop_after_chunks(chunk_count, *answers):
        server.reply(*[reply_in(protocol, *events) for events in answers])
        stop_event, received_count = threading.Event(), 0
        for _ in request.user("Go").stream().chat_response().pipe(chat.stop_when(stop_event)):
            if (received_count := received_count + 1) == chunk_count:
                stop_event.set()
        wait_until(lambda: not app.budget.spent().reserved)
        return stop_event.is_set()

    for answers in [call_events, text_events], [protocol.tool_answer(LOOKUP_CALL, PAY_CALL)]:
        chunk_count = 1
        while stop_after_chunks(chunk_count, *answers):
            chunk_count += 1
    for final_step in protocol.ERROR_EVENT, TRUNCATE:
        for events in text_events, call_events:
            truncated_events = events[: -protocol.ENDS_AT - 1]
            server.reply(reply_in(protocol, *call_events), reply_in(protocol, *truncated_events, final_step))
            with pytest.raises(ChatError):
                request.user("Fail").stream().chat_response().run()

    app.advisors[1] = memory(app.store, max_messages=None)
    for next_protocol in PROTOCOLS:
        server.reply(reply_in(next_protocol, *next_protocol.answer("Fine.")))
        assert app.make_request(model_for(next_protocol, server)).user("Again").call().content() == "Fine."
        next_protocol.check_request(server.requests[-1])
        assert next_protocol.results(server.requests[-1]).count("code hunter2") == len(app.executed_tools)
