"""`sse_response` on attached runs, and its events for approvals, progress, attachments and steering."""

import json

import httpx
import pytest
from fastapi import FastAPI

import reactive_chat as rc
from reactive_chat import ChatClient, Flux, Usage
from reactive_chat.advisors import attach
from reactive_chat.runs import RunManager
from reactive_chat.testing import FakeChatModel
from reactive_chat.web import (
    ag_ui_response,
    ai_sdk_response,
    chat_completions_response,
    handle_error,
    parse_ai_sdk_request,
    sse_response,
)
from tests.support.asgi import run_asgi_server
from tests.support.front_end_app import build_call


@pytest.fixture(scope="module")
def send_response():
    """`send_response(response, last_id)` returns what an HTTP client receives."""
    app, responses = FastAPI(exception_handlers={rc.ChatError: handle_error}), []

    @app.get("/")
    def get_response():
        if isinstance(response := responses.pop(), Exception):
            raise response
        return response

    def send(response, last_id=None):
        responses.append(response)
        return client.get("/", headers={"last-event-id": last_id} if last_id else {})

    with run_asgi_server(app) as url, httpx.Client(base_url=url, timeout=30) as client:
        yield send


def parse_blocks(response):
    blocks = [dict(line.split(": ", 1) for line in b.splitlines()) for b in response.text.split("\n\n")]
    return [block for block in blocks if "data" in block]


def get_data(response, name):
    return [json.loads(block["data"]) for block in parse_blocks(response) if block["event"] == name]


def parse_events(response):
    return [json.loads(block["data"]) for block in parse_blocks(response) if block["data"] != "[DONE]"]


def search(topic: str):
    yield rc.ToolProgress({"percent": 50})
    yield "secret result"


@rc.tool(needs_approval=True)
def refund(order: int):
    return "refunded"


def create_stream(last_reply):
    first_reply = rc.Reasoning("secret"), "a\n\nb", build_call("search", topic="sky"), Usage(1, 2)
    spec = ChatClient(FakeChatModel(first_reply, last_reply), tools=[search, refund]).prompt("Hi")
    return spec.stream().chat_response().pipe(attach(documents=["secret.md"]))


def attach_run(flux):
    runs = RunManager()
    return runs.attach(runs.start(flux))


REFUND_REPLY = "c", build_call("refund", "c2", order=7), Usage(10, 20)


@pytest.mark.parametrize("last_reply", [REFUND_REPLY, ("c", Usage(10, 20), rc.BadRequestError("secret"))])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_connection_cut_after_any_event_resumes_with_the_next(send_response, last_reply, is_mapped):
    events = attach_run(create_stream(last_reply))
    response = sse_response(events.map(lambda event: event.chunk) if is_mapped else events, tool_calls=True)
    *blocks, last = expected = parse_blocks(send_response(response))
    assert last["event"] in ("done", "error") and any("." in block["id"] for block in blocks)
    for index, block in enumerate(blocks, 1):
        assert parse_blocks(send_response(response, block["id"])) == expected[index:]
    assert send_response(response, last["id"]).status_code == 204
    assert send_response(response, "1e3").status_code == 400


def get_events_except_usage(blocks):
    return [(block["event"], block["data"]) for block in blocks if block["event"] != "usage"]


def test_a_run_that_is_attached_after_the_last_event_id_loses_no_event(send_response):
    runs = RunManager()
    run_id = runs.start(create_stream("Done"))
    blocks = parse_blocks(send_response(sse_response(runs.attach(run_id))))
    for index, block in enumerate(blocks, 1):
        if block["id"].isdigit():
            resumed = send_response(sse_response(runs.attach(run_id, after=block["id"])), block["id"])
            assert get_events_except_usage(parse_blocks(resumed)) == get_events_except_usage(blocks[index:])


@pytest.mark.parametrize("respond", [ai_sdk_response, ag_ui_response])
def test_an_aggregated_response_has_the_calls_of_its_results(send_response, respond):
    response = send_response(respond(create_stream("Done").pipe(rc.operators.aggregate())))
    assert response.text.index("sky") < response.text.index("secret result") < response.text.index('"Done"')


def test_ids_are_cursors(send_response):
    events = attach_run(FakeChatModel("a b c").stream("Hi"))
    blocks = parse_blocks(send_response(sse_response(events)))
    expected = [str(event.cursor) for event in events if event.chunk.text]
    assert [block["id"] for block in blocks if block["event"] == "text"] == expected


def test_approvals_and_progress_are_sent_and_other_data_is_private(send_response):
    response = send_response(sse_response(create_stream(REFUND_REPLY)))
    assert "secret" not in response.text and "sky" not in response.text
    assert get_data(response, "progress") == [{"id": "c1", "name": "search", "data": {"percent": 50}}]
    [approval] = get_data(response, "approval")
    assert (approval["name"], approval["arguments"]) == ("refund", '{"order": 7}')
    assert rc.ToolCall.from_dict(approval["call"]).binding


@pytest.mark.parametrize("run", [False, True])
def test_calls_that_the_application_answers_are_private_and_need_no_approval(send_response, run):
    calls = [build_call("locate", "c1", city="secret"), build_call("search", "c2", topic="secret")]
    calls += [] if run else [build_call("refund", "c3", order=7)]
    client = ChatClient(FakeChatModel(tuple(calls)), tools=[search, refund, rc.ToolSpec("locate")])
    flux = client.prompt("Hi").tools(run=run).stream().chat_response()
    for source in flux, attach_run(flux):
        assert "secret" not in send_response(sse_response(source)).text
        for respond in sse_response, ai_sdk_response, ag_ui_response:
            text = send_response(respond(source)).text
            assert "approval" not in text and "interrupt" not in text and "error" not in text


def test_a_decision_matches_only_the_call_that_it_was_requested_for(send_response):
    flux = create_stream(REFUND_REPLY).cache()
    [event] = [event for event in parse_events(send_response(ai_sdk_response(flux))) if "approvalId" in event]
    part = {"type": "tool-refund", "toolCallId": "c2", "state": "approval-responded"}
    part["approval"] = {"id": event["approvalId"], "approved": True}
    [decision] = parse_ai_sdk_request({"messages": [{"role": "assistant", "parts": [part]}]}).decisions
    for source, expected in (flux, True), (create_stream(REFUND_REPLY), False):
        [call] = source.pipe(rc.operators.aggregate()).run().pending_calls
        assert decision.matches(call) is expected


def test_attachments_and_tool_output_on_request(send_response):
    response = send_response(sse_response(create_stream("Done"), attachments=True, tool_results=True))
    assert get_data(response, "attachment") == [{"documents": ["secret.md"]}]
    assert [event["data"] for event in get_data(response, "tool_output")] == ["secret result"]


def test_a_call_that_its_predicate_allows_needs_no_approval(send_response):
    allowed = rc.tool(lambda: "done", name="pay", needs_approval=lambda arguments, context: False)
    spec = ChatClient(FakeChatModel(build_call("pay"), "Paid"), tools=[allowed]).prompt("Hi")
    assert get_data(send_response(sse_response(spec.stream().chat_response())), "approval") == []


def test_generated_media_and_steering(send_response):
    spec = ChatClient(FakeChatModel([rc.Media("image/png", b"png")])).prompt("Hi")
    response = send_response(sse_response(spec.steer(Flux.just("shorter")).stream().chat_response()))
    assert get_data(response, "steering") == [{"text": "shorter"}]
    assert get_data(response, "media")[-1]["url"] == "data:image/png;base64,cG5n"


RESPONSES = sse_response, chat_completions_response, ai_sdk_response, ag_ui_response


@pytest.mark.parametrize("respond", RESPONSES)
def test_every_response_takes_chunks_text_and_run_events(send_response, respond):
    chunks = FakeChatModel("Hello").stream("Hi")
    for flux in chunks, chunks.map(lambda chunk: chunk.text), attach_run(chunks):
        assert send_response(respond(flux)).text.count('"Hello"') == 1
    assert send_response(respond(RunManager().attach("unknown"))).status_code == 404


@pytest.mark.parametrize(
    ("error", "status"),
    [(rc.runs.RunNotFoundError, 404), (rc.runs.RunConflictError, 409), (rc.runs.RunEndedError, 409)],
)
def test_errors_of_a_handler_have_a_status(send_response, error, status):
    response = send_response(error("secret"))
    assert response.status_code == status and "secret" not in response.text


@pytest.mark.parametrize("respond", [ai_sdk_response, ag_ui_response])
def test_protocols_can_hide_reasoning_and_results(send_response, respond):
    flux = create_stream("Done")
    assert "secret" not in send_response(respond(flux, reasoning=False, tool_results=False)).text
    assert "secret.md" not in send_response(respond(flux)).text
    assert send_response(respond(flux, attachments=True)).text.count("secret.md") == 1
    with pytest.raises(rc.ConfigurationError, match="reasoning"):
        respond(flux, resoning=False)


@pytest.mark.parametrize("respond", [ai_sdk_response, ag_ui_response])
def test_protocols_send_any_text_and_only_http_links(send_response, respond):
    citation = {"type": "web_search_result_location", "url": "javascript:alert(1)", "title": "Title"}
    text = rc.Text("\ud83c\n\n\u2028", rc.ProviderState("anthropic", {"citations": [citation]}))
    output = rc.AssistantMessage([text, build_call("search")])
    chunks = Flux.just(
        rc.ChatResponse([rc.Generation(output, rc.GenerationMetadata("tool_calls"))]),
        rc.ChatResponse(tool_results=[rc.ToolMessage("\ud83c", "c1")]),
    )
    response = send_response(respond(chunks))
    assert next(event["delta"] for event in parse_events(response) if "delta" in event) == text.text
    assert "Title" in response.text and "javascript" not in response.text
    assert response.text.count("ud83c") == 2


@pytest.mark.parametrize("respond", [ai_sdk_response, ag_ui_response])
def test_a_direct_tool_streams_the_answer_before_its_result(send_response, respond):
    direct = rc.tool(search, return_direct=True)
    spec = ChatClient(FakeChatModel(build_call("search", topic="sky")), tools=[direct]).prompt("Hi")
    events = parse_events(send_response(respond(spec.stream().chat_response())))
    assert [event["delta"] for event in events if "delta" in event][-1] == "secret result"
    assert "error" not in json.dumps(events).lower()


def test_an_http_error_for_use_chat_is_the_bare_message(send_response):
    response = send_response(ai_sdk_response(FakeChatModel(rc.OverloadedError("secret")).stream("Hi")))
    assert (response.status_code, response.text) == (503, "The model is overloaded.")


@pytest.mark.parametrize("provider", ["openai", "anthropic", "ollama", "dashscope"])
def test_a_file_that_the_provider_does_not_accept_is_a_400(send_response, server, provider):
    model = rc.chat_model(f"{provider}:m", base_url=server.url, api_key="k")
    flux = ChatClient(model).prompt().user(rc.Media("application/zip", b"zip")).stream().chat_response()
    for source in flux, attach_run(flux):
        response = send_response(ai_sdk_response(source, first_chunk_wait=60))
        assert (response.status_code, response.text) == (400, "The model does not accept this file.")


def test_ag_ui_without_the_request_reports_a_reset_as_the_error(send_response):
    failing, other = FakeChatModel(("Partial", rc.OverloadedError("Busy"))), FakeChatModel("Recovered")
    flux = rc.fallback(failing, other, recovery="restart").stream("Hi")
    for source in flux, attach_run(flux):
        events = parse_events(send_response(ag_ui_response(source, thread_id="t", run_id="r")))
        assert (events[0]["threadId"], events[0]["runId"], events[-1]["code"]) == ("t", "r", "overloaded")
