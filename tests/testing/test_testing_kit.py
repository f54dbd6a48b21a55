import asyncio
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import pytest
import reactivex
from reactivex import operators as ops
from reactivex.testing import TestScheduler

import reactive_chat as rc
from reactive_chat import operators as chat
from reactive_chat.testing import FakeChatModel, record, replay, verify
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply

TOOL_CALL = rc.ToolCall("c1", name="add", arguments='{"a": 1}')


@pytest.fixture
def recording_path(tmp_path):
    return tmp_path / "runs" / "recording.jsonl"


def stream_text(model, prompt="Hi", **options):
    return model.stream(prompt, **options).pipe(chat.extract_text())


@pytest.mark.parametrize("replies", [("a b ", "c"), (["a b ", "c"],)])
def test_replies_are_returned_in_order_and_the_last_repeats(replies):
    model = pickle.loads(pickle.dumps(FakeChatModel(*replies)))
    stream = stream_text(model)
    assert model.prompts == []
    assert [list(stream) for _ in range(3)] == [["a", " b", " "], ["c"], ["c"]]
    assert [prompt.messages[0].text for prompt in model.prompts] == ["Hi"] * 3


def test_every_reply_type():
    response = rc.ChatResponse([rc.Generation(rc.AssistantMessage("Mock reply"))])
    script = (rc.Reasoning("hm"), "x", rc.Usage(7, 9), rc.FinishReason.CONTENT_FILTER)
    model = FakeChatModel(
        TOOL_CALL, response, lambda prompt: prompt.messages[0].text.upper(), script, rc.RateLimitError
    )
    model.provider, model.name = "acme", "big"
    tool_response, mock_response, echo_response, scripted_response = (model.call("hi") for _ in range(4))
    assert (tool_response.result.output.tool_calls, tool_response.result.metadata.finish_reason) == (
        (TOOL_CALL,),
        "tool_calls",
    )
    assert (mock_response.text, echo_response.text) == ("Mock reply", "HI")
    assert (echo_response.metadata.provider, echo_response.metadata.model) == ("acme", "big")
    assert (scripted_response.result.output.reasoning, scripted_response.metadata.usage) == (
        "hm",
        rc.Usage(7, 9),
    )
    assert scripted_response.result.metadata.finish_reason == "content_filter"
    with pytest.raises(rc.RateLimitError):
        model.call("hi")


@pytest.mark.parametrize("replies", [(), ([],), ({"a": 1},), (("a", -1),), (iter("a"),)])
def test_invalid_script_is_rejected_at_construction(replies):
    with pytest.raises(rc.ConfigurationError):
        FakeChatModel(*replies)


def test_max_tokens_and_retries():
    model = FakeChatModel(rc.ServerError("x"), "a b c", retries=1)
    verify(model.stream("Hi", max_tokens=2)).expect_text("a b").expect_finish("length").expect_complete()
    assert len(model.prompts) == 2


@pytest.mark.parametrize("name", ["first_content", "idle", "total"])
def test_timeouts(name):
    model = FakeChatModel((2, 2, "late"), timeouts=rc.Timeouts(**{name: 3}))
    verifier = verify(model.stream("Hi")).expect_no_event(3)
    verifier.expect_error(rc.ChatTimeoutError, name)
    assert verifier.now == 3


def test_infinite_script_respects_backpressure():
    generated, endings = [], []
    model = FakeChatModel(lambda _: (generated.append(1) or text for text in repeat("x")))
    verify(model.stream("Hi").pipe(chat.on_end(endings.append))).expect_text("xxx").dispose()
    assert (len(generated), endings[0].status) == (3, "cancelled")


def test_fake_model_runs_on_the_rxpy_test_scheduler():
    scheduler, received = TestScheduler(), []
    stream = stream_text(FakeChatModel("a b", delay=10))
    stream.subscribe(lambda text: received.append((scheduler.clock, text)), scheduler=scheduler)
    scheduler.advance_to(100)
    assert received == [(10, "a"), (20, " b")]


def test_recording_replays_with_new_run_ids_and_stores_no_credentials(server, recording_path):
    call = {"tool_calls": [{"index": 0, "id": "c1", "function": {"name": "add", "arguments": "{}"}}]}
    server.reply(Reply(*encode_response("a\u2028", "b", call)))
    options = {"extra_headers": {"x-key": "header-secret"}, "extra_body": {"key": "body-secret"}}
    live = list(record(create_mock_model(server), recording_path).stream("Hi", **options))
    assert not any(secret in recording_path.read_text() for secret in ("sk-test-key", "-secret", "x-key"))
    model = pickle.loads(pickle.dumps(replay(recording_path)))
    first, second = (list(model.stream("Hi", **options)) for _ in range(2))
    assert [chunk.generations for chunk in first] == [chunk.generations for chunk in live]
    assert first[-1].metadata.usage == live[-1].metadata.usage
    assert len({run[0].metadata.run_id for run in (live, first, second)}) == 3


def test_errors_are_recorded_and_replayed(server, recording_path):
    rate_limit_reply = build_json_reply(
        {"error": {"message": "slow, header-secret"}}, 429, {"retry-after": "7"}
    )
    server.reply(rate_limit_reply, Reply(encode_event("a"), 0.05, TRUNCATE))
    model = record(
        create_mock_model(server, retries=0, extra_headers={"x-key": "header-secret"}), recording_path
    )
    for get_model in (lambda: model, lambda: replay(recording_path)):
        with pytest.raises(rc.RateLimitError) as rate_limit_info:
            get_model().call("one")
        with pytest.raises(rc.TruncatedStreamError) as truncation_info:
            get_model().call("two")
        assert (
            rate_limit_info.value.status,
            rate_limit_info.value.retry_after,
            truncation_info.value.partial.text,
        ) == (429, 7, "a")
    assert "header-secret" not in recording_path.read_text()


@pytest.mark.parametrize(("speed", "seconds"), [(None, 0), (1, 12), (4, 3)])
def test_replay_scales_recorded_delays_by_speed(recording_path, speed, seconds):
    verify(stream_text(record(FakeChatModel((4, "a", 8, "b")), recording_path))).expect_text(
        "ab"
    ).expect_complete()
    verifier = verify(stream_text(replay(recording_path, speed=speed))).expect_next("a", "b")
    verifier.expect_complete()
    assert verifier.now == seconds


def test_cancelled_run_replays_as_a_truncated_stream(recording_path):
    model = record(FakeChatModel("a b c"), recording_path)
    verify(stream_text(model)).expect_next("a").dispose()
    verify(stream_text(replay(recording_path))).expect_next("a").expect_error(
        rc.TruncatedStreamError, "stopped"
    )
    model.call("Hi")
    assert replay(recording_path).call("Hi").text == "a b c"


def test_concurrent_runs_and_an_unrecorded_prompt(recording_path):
    model = record(FakeChatModel(lambda prompt: prompt.messages[0].text), recording_path)
    prompts = [f"question {n} of many" for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(model.call, prompts))
    replay_model = replay(recording_path)
    assert [replay_model.call(prompt).text for prompt in prompts] == prompts
    with pytest.raises(rc.ConfigurationError, match=r"nearest: .*question 17 of many"):
        replay_model.call("question 17 of any")
    with pytest.raises(rc.ConfigurationError, match=r"request: .*temperature"):
        replay_model.call(prompts[0], temperature=1)


@pytest.mark.parametrize(
    "corrupt_record",
    [
        lambda run: json.dumps(run)[:-9],
        lambda run: '{"name": "other"}',
        lambda run: "[" * 100_000,
        lambda run: json.dumps(run | {"version": 2}),
        lambda run: json.dumps(run | {"status": "error", "failure": {"kind": "eval", "message": "1"}}),
    ],
)
def test_corrupt_recording_error_names_the_line(recording_path, corrupt_record):
    record(FakeChatModel("a"), recording_path).call("Hi")
    line = recording_path.read_text()
    recording_path.write_text(line + corrupt_record(json.loads(line)))
    for open_recording in (replay, lambda recording_path: record(FakeChatModel("a"), recording_path)):
        with pytest.raises(rc.InvalidDataError, match="line 2"):
            open_recording(recording_path)


@pytest.mark.parametrize(
    ("add_expectations", "message"),
    [
        (lambda verifier: verifier.expect_next(1), "Step 1 expected item 1, but got item ChatResponse"),
        (lambda verifier: verifier.expect_next(lambda chunk: False), "an item that passes"),
        (lambda verifier: verifier.expect_text("a c"), "got the text 'a b'"),
        (lambda verifier: verifier.expect_text("a b c"), "got completion"),
        (lambda verifier: verifier.expect_text("a").expect_finish(), "more text"),
        (lambda verifier: verifier.expect_text("a b").expect_finish("length"), "Step 2.*got 'stop'"),
        (lambda verifier: verifier.expect_no_event(5.1), r"at 5 s"),
        (lambda verifier: verifier.advance(6).expect_no_event(1), "expected no event"),
        (lambda verifier: verifier.expect_complete(), "expected completion"),
        (lambda verifier: verifier.expect_next_count(4).expect_error(), "got completion"),
    ],
)
def test_unmet_expectation_fails(add_expectations, message):
    with pytest.raises(AssertionError, match=message):
        add_expectations(verify(FakeChatModel("a b", delay=5).stream("Hi")))


def test_verify_accepts_plain_observables_and_shared_streams():
    verify(reactivex.interval(3600).pipe(ops.take(2))).advance(7200).expect_next(0, 1).expect_complete()
    verify(stream_text(FakeChatModel("a", delay=99)).share()).expect_no_event(99).expect_next(
        "a"
    ).expect_complete()
    with pytest.raises(AssertionError, match="real time"):
        verify(reactivex.never(), timeout=0.05).expect_complete()


def test_verifier_without_a_terminal_step_fails(tmp_path):
    with pytest.raises(AssertionError, match="not run to its end"), verify(reactivex.just(1)) as verifier:
        verifier.expect_next(1)
    source = "import reactivex, reactive_chat.testing as t\ndef test_it(): t.verify(reactivex.just(1))"
    (tmp_path / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "reactive_chat.testing.pytest_plugin"]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 failed" in result.stdout
    assert "test_it.py:2 was not run to its end" in result.stdout


def test_verify_waits_for_a_network_stream(server):
    resume = threading.Event()
    server.reply(Reply(resume, *encode_response("a", "b")), Reply(encode_event("a"), HANG))
    stream = create_mock_model(server).stream("Hi").pipe(ops.timeout(90.0))
    verifier = verify(stream).expect_no_event(0.05)
    resume.set()
    verifier.expect_text("ab").expect_finish().expect_complete()

    async def verify_in_event_loop():
        verify(stream).expect_text("a").dispose()

    asyncio.run(verify_in_event_loop())
    assert server.requests[1].client_disconnected.wait(30)


def test_total_timeout_includes_retries_in_virtual_time():
    model = FakeChatModel((4, rc.ServerError), (4, "a"), retries=1, timeouts=rc.Timeouts(total=6))
    verify(model.stream("Hi")).expect_no_event(6).expect_error(rc.ChatTimeoutError, "total")
