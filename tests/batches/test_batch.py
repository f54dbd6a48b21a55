import asyncio
import itertools
import re
import signal
import subprocess
import sys
import threading
import time

import pandas as pd
import pytest
import reactivex
from reactivex import operators as ops
from reactivex.testing import TestScheduler

import reactive_chat as rc
from reactive_chat import batch
from reactive_chat import operators as chat
from tests.support.openai_chat import create_mock_model, encode_response
from tests.support.server import HANG, Reply, build_json_reply, wait_until


def get_prompt_text(request):
    return request.json["messages"][-1]["content"]


def make_error_reply(status, **headers):
    return build_json_reply({"error": {"message": "no"}}, status, headers)


def make_echo_model(server, **replies_by_prompt):
    server.reply(
        lambda request: (
            replies_by_prompt.get(get_prompt_text(request))
            or Reply(*encode_response(get_prompt_text(request), "!"))
        )
    )
    return create_mock_model(server, retries=0)


def test_failed_row_is_an_error_result_and_order_is_preserved(server):
    model = make_echo_model(server, a=Reply(0.2, *encode_response("slow")), b=make_error_reply(400))
    a, b, c = batch(["a", "b", "c"], model.stream)
    assert (a.value.text, b.value, c.value.text, c.usage.total_tokens) == ("slow", None, "c!", 7)
    assert isinstance(b.error, rc.BadRequestError)


def test_unordered_batch_emits_rows_in_completion_order(server):
    first_row_received, items = threading.Event(), []
    model = make_echo_model(server, a=Reply(first_row_received, *encode_response("slow")))
    for row in batch(["a", "c"], model.stream, ordered=False):
        items.append(row.item)
        first_row_received.set()
    assert items == ["c", "a"]


def test_text_deltas_are_joined_and_strings_of_unknown_kind_are_an_error(server):
    client = rc.ChatClient(make_echo_model(server))
    assert batch(["a"], lambda item: client.prompt(item).stream().content()).run().value == "a!"
    assert (
        batch(["a"], lambda item: reactivex.of("x", "y"))
        .run()
        .error.message.startswith("Cannot reduce 2 strings")
    )


@pytest.mark.parametrize(
    ("operators", "value"),
    [
        ([chat.redact("two"), chat.extract_text()], "<think>Hm</think>One [REDACTED]. Three four."),
        ([chat.stop_at("four"), chat.extract_text()], "<think>Hm</think>One two. Three "),
        ([chat.split_reasoning(), chat.extract_text(), chat.coalesce(1)], "One two. Three four."),
        ([chat.split_reasoning(), chat.extract_text(), ops.scan(str.__add__, "")], "One two. Three four."),
        ([chat.extract_text(), chat.sentences()], ["<think>Hm</think>One two.", "Three four."]),
    ],
)
def test_row_value_after_text_operators(server, operators, value):
    model = make_echo_model(
        server, a=Reply(*encode_response("<think>Hm</think>", "One two.", " Three", " four."))
    )
    assert batch(["a"], lambda item: model.stream(item).pipe(*operators)).run().value == value


def test_mapped_text_deltas_are_joined_when_their_length_changes(server):
    client = rc.ChatClient(make_echo_model(server, a=Reply(*encode_response("One", " two", " three"))))
    row = batch(["a"], lambda item: client.prompt(item).stream().content().map("<{}>".format)).run()
    assert row.value == "<One>< two>< three>"


def test_async_input_and_consumer(server):
    async def generate_items():
        for letter in "abc":
            yield letter

    async def main():
        return [row.value.text async for row in batch(generate_items(), make_echo_model(server).stream)]

    assert asyncio.run(main()) == ["a!", "b!", "c!"]


def test_blocking_or_failing_input_drops_no_rows(server):
    first_row_received = threading.Event()

    def generate_items():
        yield "a"
        assert first_row_received.wait(30)
        yield "b"
        raise OSError("disk")

    texts = []
    with pytest.raises(OSError, match="disk"):
        for row in batch(generate_items(), make_echo_model(server).stream):
            texts.append(row.value.text)
            first_row_received.set()
    assert texts == ["a!", "b!"]


def test_reorder_buffer_is_bounded_while_one_row_is_pending():
    scheduler, started, rows = TestScheduler(), [], []

    def process_item(n):
        started.append(n)
        return reactivex.just(n) if n else reactivex.timer(100.0)

    batch(range(3000), process_item, 4).subscribe(rows.append, scheduler=scheduler)
    scheduler.advance_to(50)
    assert rows == [] and 1000 < len(started) < 1100
    scheduler.advance_to(200)
    assert [row.index for row in rows] == list(range(3000))


def test_slow_consumer_applies_backpressure_to_an_infinite_input():
    numbers = itertools.count()
    for row in batch(numbers, reactivex.just, 4):
        time.sleep(0.01)
        if row.index == 10:
            break
    assert next(numbers) < 25


def test_status_429_reduces_concurrency_and_fails_no_row(server):
    server.reply(*[make_error_reply(429, **{"retry-after": "0.1"})] * 12, Reply(*encode_response("ok")))
    started = []
    model = create_mock_model(server, retries=0)
    rows = list(batch(range(20), lambda n: started.append(n) or model.stream(str(n)), 4))
    assert [row.value.text for row in rows] == ["ok"] * 20
    assert len(started) == 20
    # By request 7 the concurrency is 1, so each request waits for the full retry-after delay.
    assert server.requests[11].arrived - server.requests[7].arrived > 0.35


def test_long_retry_after_aborts_the_batch(server):
    server.reply(make_error_reply(429, **{"retry-after": "7200"}))
    with pytest.raises(rc.RateLimitError):
        list(batch(["a"] * 100, create_mock_model(server).stream, 2))
    assert len(server.requests) <= 2


def test_authentication_error_aborts_the_batch_only_if_every_model_returns_it(server):
    row_failed, rows = threading.Event(), []
    model = make_echo_model(server, a=Reply(row_failed, *encode_response("paid")), b=make_error_reply(401))

    def stream_row(item):
        return rc.fallback(model, model).stream(item).do_action(on_error=lambda _: row_failed.set())

    with pytest.raises(rc.AllModelsFailedError):
        rows.extend(batch(["a", "b", "c", "d"], stream_row, 2))
    assert [row.item for row in rows] == ["a", "b"] and rows[0].value.text == "paid"
    server.reply(make_error_reply(401), make_error_reply(400), Reply(*encode_response("ok")))
    assert [not row.error for row in batch(["a", "b"], rc.fallback(model, model).stream, 1)] == [False, True]


def test_only_consecutive_row_failures_abort_the_batch():
    with pytest.raises(rc.ChatError, match=r"25 consecutive failures.*ZeroDivisionError"):
        list(batch(itertools.count(), lambda n: 1 / 0))
    rows = list(batch(range(400), lambda n: 1 / 0 if n % 2 else reactivex.timer(0.05), 200))
    assert sum(row.error is not None for row in rows) == 200


def stream_until_sigint(server, model, request_count):
    """Return a row function, and send SIGINT once all but one of `request_count` rows have completed."""
    endings = []

    def send_sigint():
        wait_until(lambda: len(server.requests) == len(endings) + 1 == request_count, 30)
        time.sleep(0.3)  # on_end fires just before the batch receives the completion.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=send_sigint).start()
    return lambda item: model.stream(item).pipe(chat.on_end(endings.append))


def test_sigint_flushes_the_reorder_buffer(server):
    model, rows = make_echo_model(server, a=Reply(HANG)), []
    stream_row = stream_until_sigint(server, model, 3)
    with pytest.raises(KeyboardInterrupt):
        rows.extend(batch(["a", "b", "c"], stream_row))
    assert [row.value.text for row in rows] == ["b!", "c!"]
    assert next(
        request for request in server.requests if get_prompt_text(request) == "a"
    ).client_disconnected.wait(30)


def test_sigint_returns_a_partial_dataframe(server):
    model = make_echo_model(server, a=Reply(HANG))
    stream_row = stream_until_sigint(server, model, 2)
    with pytest.warns(UserWarning, match="KeyboardInterrupt"):
        dataframe = batch(pd.Series(["a", "b"]), stream_row).to_dataframe()
    assert list(dataframe.text) == [None, "b!"] and "stopped" in str(dataframe.error[0])


def test_dataframe_preserves_the_series_index_and_skips_missing_values(server, capsys):
    column, model = pd.Series(["a", None, "c"], index=["x", "x", "w"]), make_echo_model(server)
    dataframe = batch(column, lambda cell: model.stream(f"{cell}"), progress=True).to_dataframe()
    assert list(dataframe.index) == ["x", "x", "w"] and list(dataframe.text) == ["a!", None, "c!"]
    assert "missing" in str(dataframe.error.iloc[1]) and len(server.requests) == 2
    assert "14 tokens, 1 failed" in capsys.readouterr().err
    assert batch([], model.stream).to_dataframe().empty


@pytest.mark.parametrize("items", ["text", pd.DataFrame([[1, 2]], columns=["a", "a"]), 5])
def test_invalid_items_argument_is_rejected(items):
    with pytest.raises(rc.ConfigurationError):
        batch(items, reactivex.just)


def test_checkpoint_replays_chained_requests_and_retries_failed_rows(server, tmp_path):
    path, model = tmp_path / "rows.jsonl", make_echo_model(server, **{"b!": make_error_reply(400)})

    def stream_chained(text):
        return (
            model.stream(text)
            .pipe(rc.operators.aggregate())
            .flat_map(lambda response: model.stream(response.text))
        )

    first, _ = batch(["a", "b"], stream_chained, checkpoint=path)
    make_echo_model(server)
    a, b = batch(["a", "b"], stream_chained, checkpoint=path)
    assert (a.resumed, b.resumed, b.value.text, len(server.requests)) == (True, False, "b!!", 6)
    assert (a.value.generations, a.usage) == (first.value.generations, first.usage)
    assert "sk-test-key" not in path.read_text()


def test_checkpoint_does_not_match_a_different_request(server, tmp_path):
    model = make_echo_model(server)

    def get_resumed_flags(items, process_item):
        return [row.resumed for row in batch(items, process_item, checkpoint=tmp_path / "rows")]

    assert get_resumed_flags(["a"], model.stream) == [False]
    assert get_resumed_flags(["b", "a"], model.stream) == [False, True]
    assert get_resumed_flags(["a"], create_mock_model(server, temperature=0.5).stream) == [False]
    assert get_resumed_flags(["a"], lambda item: model.stream(item, output_schema={"type": "object"})) == [
        False
    ]
    assert get_resumed_flags(
        ["a"], rc.chat_model("openai:b", base_url=f"{server.url}/v1", api_key="k").stream
    ) == [False]
    assert get_resumed_flags(["a"], model.stream) == [True]


def test_cancelled_run_is_replayed_but_not_as_a_complete_response(server, tmp_path):
    model, path = make_echo_model(server), tmp_path / "rows"
    for _ in range(2):
        assert batch(["a"], lambda item: model.stream(item).take(1), checkpoint=path).run().value.text == "a"
    assert len(server.requests) == 1
    assert batch(["a"], model.stream, checkpoint=path).run().value.text == "a!"


def test_killed_batch_resumes_from_a_truncated_checkpoint(server, tmp_path):
    path, model = tmp_path / "rows", make_echo_model(server, c=Reply(HANG))
    program = (
        "import sys, reactive_chat as rc\n"
        "model = rc.chat_model('openai:gpt-test', base_url=sys.argv[1], api_key='other')\n"
        "rc.batch(list('abc'), model.stream, 1, checkpoint=sys.argv[2]).run()"
    )
    with subprocess.Popen([sys.executable, "-c", program, f"{server.url}/v1", path]) as child:
        try:
            wait_until(lambda: len(server.requests) == 3, 30)
        finally:
            child.kill()
    path.write_bytes(path.read_bytes()[:-20])
    make_echo_model(server)
    for expected in [True, False, False], [True] * 3:
        assert [row.resumed for row in batch(list("abc"), model.stream, checkpoint=path)] == expected


@pytest.mark.parametrize(
    "data", [b"a,b\n1,2", b'{"row":0}', b'{"format":"reactive_chat.checkpoint","version":3}\n']
)
def test_invalid_checkpoint_file_is_rejected_and_not_modified(data, tmp_path):
    (path := tmp_path / "file").write_bytes(data)
    with pytest.raises(rc.InvalidDataError):
        batch([1], reactivex.just, checkpoint=path).run()
    assert path.read_bytes() == data


def test_custom_model_that_bypasses_the_checkpoint_is_rejected(tmp_path):
    class CustomModel(rc.ChatModel):
        def stream(self, prompt, **options):
            return reactivex.just(rc.ChatResponse([rc.Generation(rc.AssistantMessage("hi"))]))

    with pytest.raises(rc.ConfigurationError, match="pay for it again"):
        batch(["a"], CustomModel().stream, checkpoint=tmp_path / "rows").run()
    runs = [
        batch(["a"], rc.fallback(CustomModel()).stream, checkpoint=tmp_path / "rows").run() for _ in range(2)
    ]
    assert [(row.value.text, row.resumed) for row in runs] == [("hi", False), ("hi", True)]


def run_and_resume(server, path, process_item):
    """Run the batch twice, assert that the second run resumes without a request, and return the text."""
    first, request_count = batch(["a"], process_item, checkpoint=path).run(), len(server.requests)
    second = batch(["a"], process_item, checkpoint=path).run()
    assert second.resumed and len(server.requests) == request_count
    assert second.value.text == first.value.text
    return first.value.text


@pytest.mark.parametrize(
    ("operators", "text"),
    [
        ([chat.redact("hunter2")], "Use [REDACTED] now. Bye"),
        ([chat.redact(re.compile(r"hunter\d|[A-Z]{8}"))], "Use [REDACTED] now. Bye"),
        ([chat.redact("Use", replacement="1"), chat.redact("hunter2", replacement="2")], "1 2 now. Bye"),
        ([chat.stop_at("."), chat.redact("hunter2")], "Use [REDACTED] now"),
        ([chat.redact("hunter2"), ops.take(2)], "Use [REDACTED] now"),
    ],
)
def test_checkpoint_does_not_contain_redacted_text(server, tmp_path, operators, text):
    model = make_echo_model(server, a=Reply(*encode_response("Use hun", "ter2 now", ". Bye")))
    assert run_and_resume(server, tmp_path / "c", lambda item: model.stream(item).pipe(*operators)) == text
    assert "ter2" not in (tmp_path / "c").read_text()
    assert batch(["a"], model.stream, checkpoint=tmp_path / "c").run().value.text == "Use hunter2 now. Bye"


@pytest.mark.parametrize("redact_first_request", [True, False])
def test_redacted_chain_resumes_without_new_requests(server, tmp_path, redact_first_request):
    model, redact_secret = (
        make_echo_model(server, a=Reply(*encode_response("hunter2"))),
        chat.redact("hunter2"),
    )

    def stream_chained(item):
        first = model.stream(item).pipe(*[redact_secret] * redact_first_request, chat.aggregate())
        return first.pipe(ops.flat_map(lambda response: model.stream(response.text)), redact_secret)

    assert run_and_resume(server, tmp_path / "c", stream_chained) == "[REDACTED]!"
    assert "hunter2" not in (tmp_path / "c").read_text()
