"""Delivery to real Qt and Tk windows. Each program is a subprocess, as a toolkit needs the main thread."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from reactive_chat import ConfigurationError
from reactive_chat.gui import on_qt, on_tk
from tests.support import windows
from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import HANG, TRUNCATE, Reply, wait_until

ROOT = Path(__file__).parents[2]
screen = windows.screen

SETUP = """
import json, threading, time
from reactivex import operators as ops
from reactive_chat import chat_model, operators as chat
from tests.support.windows import {toolkit}Window

window, received = {toolkit}Window(), []
chunks = chat_model().stream("Hi")
texts = chunks.pipe(chat.extract_text())
is_main_thread = lambda: threading.current_thread() is threading.main_thread()
"""


@pytest.fixture(params=["Qt", "Tk"])
def toolkit(request):
    pytest.importorskip({"Qt": "PySide6", "Tk": "tkinter"}[request.param])
    return request.param


@pytest.fixture
def environment(screen, server):
    model = {"REACTIVE_CHAT_MODEL": "openai:gpt-test", "OPENAI_API_KEY": "key"}
    return os.environ | model | {"OPENAI_BASE_URL": f"{server.url}/v1", "DISPLAY": screen}


@pytest.fixture
def run_program(toolkit, environment):
    """A function that runs `code`, the window's event loop and `epilogue`, then returns `received`."""

    def run_program(code, epilogue=""):
        parts = (
            SETUP.format(toolkit=toolkit),
            dedent(code),
            "window.run()",
            epilogue,
            "print(json.dumps(received))",
        )
        command = [sys.executable, "-c", "\n".join(parts)]
        process = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=60
        )
        assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
        return json.loads(process.stdout)

    return run_program


def test_items_are_delivered_in_order_on_the_gui_thread(run_program, server):
    words = [f"{number} " for number in range(2000)]
    server.reply(Reply(*encode_response(*words)))
    received = run_program("""
        on_next = lambda text: received.append([text, is_main_thread()])
        texts.pipe(window.deliver).subscribe(on_next, None, window.close)
    """)
    assert received == [[word, True] for word in words]


def test_error_is_delivered_on_the_gui_thread_after_the_text(run_program, server):
    server.reply(Reply(encode_event("Hel"), 0.05, TRUNCATE))
    received = run_program("""
        def on_error(error):
            received.append([type(error).__name__, is_main_thread()])
            window.close()
        texts.pipe(window.deliver).subscribe(received.append, on_error)
    """)
    assert received == ["Hel", ["TruncatedStreamError", True]]


def test_only_downstream_operators_and_timers_run_on_the_gui_thread(run_program, server):
    server.reply(Reply(encode_event("a"), HANG))
    received = run_program("""
        record_thread = ops.do_action(lambda _: received.append(is_main_thread()))
        stream = texts.pipe(record_thread, window.deliver, ops.debounce(0.05), record_thread)
        stream.subscribe(lambda _: window.close())
    """)
    assert received == [False, True]


def test_subscribing_from_a_worker_thread(run_program, server):
    server.reply(Reply(*encode_response("a", "b")))
    received = run_program("""
        callbacks = lambda text: received.append([text, is_main_thread()]), None, window.close
        threading.Thread(target=texts.pipe(window.deliver).subscribe, args=callbacks).start()
    """)
    assert received == [["a", True], ["b", True]]


def test_closing_the_window_disposes_the_stream_before_process_exit(run_program, server):
    server.reply(Reply(encode_event("a"), HANG))
    received = run_program(
        """
        ended = threading.Event()
        observed = chunks.pipe(chat.on_end(lambda ending: (received.append(ending.status), ended.set())))
        observed.pipe(window.deliver).subscribe(lambda _: window.after(20, window.close), received.append)
        """,
        epilogue="assert ended.wait(30)",
    )
    assert received == ["cancelled"]
    assert server.requests[0].client_disconnected.wait(30)


def test_infinite_stream_is_paused_and_does_not_starve_the_event_loop(run_program, server):
    server.reply(Reply(iter(lambda: encode_event("x" * 1000), None)))
    received = run_program("""
        read, drawn = [], []
        def schedule_tick(remaining):
            if remaining > 0 or len(drawn) < 2:
                window.after(5, lambda: schedule_tick(remaining - 1))
            else:
                window.close()
        def draw_text(text):
            drawn or schedule_tick(40)
            drawn.append(text)
            time.sleep(0.001)
            received[:] = len(drawn), len(read)
        texts.pipe(ops.do_action(read.append), window.deliver).subscribe(draw_text)
    """)
    drawn_count, read_count = received
    assert read_count - drawn_count <= 257


def test_blocking_on_a_gui_stream_is_rejected(run_program, server):
    server.reply(Reply(*encode_response("a")))
    received = run_program("""
        try:
            list(texts.pipe(window.deliver))
        except Exception as error:
            received.append(type(error).__name__)
        window.after(1, window.close)
    """)
    assert received == ["ConfigurationError"] and not server.requests


def test_async_callback_is_rejected(run_program, server):
    server.reply(Reply(*encode_response("a")))
    received = run_program("""
        async def draw_text(text):
            received.append(text)
        on_error = lambda error: (received.append(str(error)), window.close())
        texts.pipe(window.deliver).subscribe(draw_text, on_error)
    """)
    assert len(received) == 1 and "cannot be async" in received[0]


@pytest.mark.parametrize("operator", [on_qt, on_tk])
def test_non_widget_argument_is_rejected(operator):
    with pytest.raises(ConfigurationError, match="widget, not a str"):
        operator("window")


def test_example_sends_typed_input_and_cancels_the_previous_request(toolkit, environment, server):
    def run_xdotool(*arguments):
        return subprocess.check_output(
            ["xdotool", *arguments], env=environment, text=True, timeout=60
        ).strip()

    server.reply(Reply(encode_event("Air scatters"), HANG))
    command = [sys.executable, ROOT / f"docs/examples/{toolkit.lower()}_chat.py"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            window = run_xdotool("search", "--sync", "--onlyvisible", "--name", f"on {toolkit}")
            run_xdotool(
                "windowfocus", "--sync", window, "mousemove", "--window", window, "40", "20", "click", "1"
            )
            for request_count, question in enumerate(["why", "how"], 1):
                run_xdotool("sleep", "0.3", "key", *question, "Return")
                wait_until(lambda request_count=request_count: len(server.requests) == request_count, 30)
            assert [request.json["messages"][-1]["content"] for request in server.requests] == ["why", "how"]
            assert (
                server.requests[0].client_disconnected.wait(30)
                and not server.requests[1].client_disconnected.is_set()
            )
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
