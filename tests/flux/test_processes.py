"""Blocking calls and interpreter shutdown, tested in subprocesses that treat warnings as errors."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from textwrap import dedent

import pytest

from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import HANG, Reply, wait_until

# base_url uses a host name because an IP address would hide a DNS lookup that fails during shutdown.
PRELUDE = """
import asyncio, os, signal, sys, threading, reactivex
from reactive_chat import Flux, chat_model, operators as chat
signal.signal(signal.SIGINT, signal.default_int_handler)
model = chat_model("openai:gpt-test", base_url=f"http://localhost:{sys.argv[1]}/v1", api_key="k", retries=0)
flux = model.stream("Hi")
def print_line(*values): print(*values, flush=True)
def call(*_): print_line(model.call("Hi").text)
async def acall(*_): print_line((await model.acall("Hi")).text)
async def call_in_loop(*_): call()
"""


@contextmanager
def start_program(server, code):
    command = [
        sys.executable,
        "-W",
        "error",
        "-X",
        "dev",
        "-c",
        PRELUDE + dedent(code),
        str(server.server_port),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_output(process):
    """Return stdout's words and stderr's lines, without asyncio's load-dependent slow-callback warnings."""
    stdout, stderr = process.communicate(timeout=60)
    return stdout.split(), [line for line in stderr.splitlines() if not line.startswith("Executing <")]


def run_program(server, code):
    with start_program(server, code) as process:
        stdout_words, stderr_lines = wait_for_output(process)
    assert (stderr_lines, process.returncode) == ([], 0)
    return stdout_words


def test_blocking_calls_work_in_any_context_and_share_a_connection(server):
    code = """
        call()
        thread = threading.Thread(target=call); thread.start(); thread.join()
        asyncio.run(call_in_loop())
        reactivex.just(1).subscribe(call)
        print_line(*flux.pipe(chat.extract_text()))
        flux.pipe(chat.aggregate()).subscribe(call)
    """
    assert run_program(server.reply(Reply(b"".join(encode_response("ok")))), code) == ["ok"] * 6
    assert len({request.connection for request in server.requests[:6]}) == 1


def test_calls_work_in_async_callbacks(server):
    code = """
        aggregated, done = flux.pipe(chat.aggregate()), threading.Semaphore(0)
        for callback in (call_in_loop, acall):
            aggregated.subscribe(callback, on_completed=done.release)
            done.acquire()
        async def main():
            await aggregated.do_action(call).pipe(chat.on_end(call_in_loop))
        asyncio.run(main())
    """
    assert run_program(server.reply(Reply(*encode_response("ok"))), code) == ["ok"] * 4


def test_each_event_loop_reuses_a_connection_and_leaks_no_resources(server):
    code = """
        import gc
        async def main():
            await acall(); await acall()
        def count_resources():
            gc.collect()
            loops = sum(isinstance(item, asyncio.AbstractEventLoop) for item in gc.get_objects())
            return len(os.listdir("/dev/fd")), threading.active_count(), loops
        asyncio.run(main())
        before = count_resources()
        for _ in range(4): asyncio.run(main())
        assert count_resources() == before, (before, count_resources())
    """
    assert run_program(server.reply(Reply(b"".join(encode_response("ok")))), code) == ["ok"] * 10
    assert [request.connection for request in server.requests] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_parent_and_forked_child_use_separate_connections(server):
    code = """
        import warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        call()
        if not (child_pid := os.fork()):
            signal.alarm(45)
            call()
            asyncio.run(acall())
            flux.pipe(chat.extract_text()).subscribe(print_line)
            sys.exit()
        assert os.waitpid(child_pid, 0)[1] == 0
        call()
    """
    assert run_program(server.reply(Reply(b"".join(encode_response("ok")))), code) == ["ok"] * 5
    first, *child_connections, last = [request.connection for request in server.requests]
    assert first == last and first not in child_connections


@pytest.mark.parametrize(
    "code",
    [
        """
        Flux.wrap(reactivex.never()).subscribe(print_line)
        Flux.wrap(reactivex.interval(0.01)).subscribe()
        flux.pipe(chat.extract_text()).subscribe(print_line)
        """,
        """
        async def print_after_delay(text):
            await asyncio.sleep(0.05)
            print_line(text)
        chained = flux.pipe(chat.aggregate()).flat_map(lambda _: flux)
        chained.pipe(chat.extract_text()).subscribe(print_after_delay)
        """,
        """
        def subscribe_after_main():
            threading.main_thread().join()
            flux.pipe(chat.extract_text()).subscribe(print_line)
        threading.Thread(target=subscribe_after_main).start()
        """,
    ],
    ids=["with idle subscriptions", "chained", "after the main thread exits"],
)
def test_exit_waits_for_requests_in_flight(server, code):
    assert run_program(server.reply(Reply(0.1, *encode_response("a", "b"))), code) == ["a", "b"]


def test_exit_does_not_wait_for_abandoned_iterators(server):
    code = """
        text = flux.pipe(chat.extract_text())
        plain, shared = iter(text), iter(text.share())
        print_line(next(plain), next(shared))
    """
    assert run_program(server.reply(Reply(encode_event("a"), HANG)), code) == ["a", "a"]


@pytest.mark.parametrize(
    "wait_statement",
    [
        "stream.run()",
        "asyncio.run(asyncio.wait_for(stream, 60))",
        "stream.subscribe(); threading.Event().wait()",
        "stream.subscribe()",
    ],
    ids=["blocked", "in a loop", "subscribed", "during exit"],
)
def test_sigint_cancels_the_stream(server, wait_statement):
    code = f"""
        async def print_ending(ending):
            await asyncio.sleep(0.01)
            print_line(ending.status, ending.response.text)
        stream = flux.pipe(chat.on_end(print_ending), chat.extract_text()).do_action(print_line)
        {wait_statement}
    """
    with start_program(server.reply(Reply(encode_event("a"), HANG)), code) as process:
        assert process.stdout.readline() == "a\n"
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        stdout_words, stderr_lines = wait_for_output(process)
    assert stdout_words == ["cancelled", "a"]
    assert stderr_lines[-1:] == ([] if wait_statement == "stream.subscribe()" else ["KeyboardInterrupt"])
    wait_until(server.requests[0].client_disconnected.is_set)
