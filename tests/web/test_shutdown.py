"""Signals to real uvicorn processes: no tool is cut, no turn is lost, and no reservation stays open."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import pytest

from reactive_chat.advisors import budget
from reactive_chat.stores import SQLiteStore
from tests.support.openai_chat import encode_event, encode_response
from tests.support.protocols.openai_chat import tool_answer
from tests.support.server import HANG, Reply, wait_until
from tests.support.stores import is_listening

pytestmark = pytest.mark.slow
ROUTES = "sse", "acall", "call", "subscribe"


class AppProcess:
    def __init__(self, resources, directory, model_url, *arguments, default_grace=60):
        self.directory, self.store = directory, SQLiteStore(directory / "store.db")
        self._pool = resources.enter_context(ThreadPoolExecutor(32))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", directory / "log"
        command = [sys.executable, "-m", "uvicorn", "tests.support.shutdown_app:app", "--port", str(port)]
        environment = os.environ | {"OUTPUT_DIRECTORY": str(directory), "MODEL_URL": model_url}
        environment["DEFAULT_GRACE_SECONDS"] = str(default_grace)
        log = resources.enter_context(self._log.open("w"))
        self.process = resources.enter_context(
            subprocess.Popen([*command, *arguments], env=environment, stdout=log, stderr=log, process_group=0)
        )
        resources.callback(self._kill_workers)
        resources.callback(self.allow_credit)
        wait_until(lambda: is_listening(port), 60)

    def _kill_workers(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def wait_for_log(self, text):
        wait_until(lambda: text in self._log.read_text(), 60)

    def send_request(self, route, conversation_id):
        return self._pool.submit(httpx.get, f"{self._url}/{route}/{conversation_id}", timeout=120)

    def begin_shutdown(self):
        self.process.terminate()
        self.wait_for_log("Shutting down")

    def allow_credit(self):
        (self.directory / "bank_is_ready").touch()

    def read_steps(self):
        path = self.directory / "steps"
        return path.read_text().splitlines() if path.exists() else []

    def read_turn(self, conversation_id):
        (turn,) = self.store.turns(conversation_id)
        return turn.status, [message.text for message in turn.messages]

    def read_reserved_tokens(self):
        spend = budget(tokens=10**7, store=self.store).spent()
        assert spend.tokens
        return spend.reserved


@pytest.fixture
def start_app(server, tmp_path):
    with ExitStack() as resources:
        yield partial(AppProcess, resources, tmp_path, server.url)


@pytest.mark.parametrize("arguments", [(), ("--timeout-graceful-shutdown", "60", "--workers", "2")])
def test_running_answers_complete_within_the_grace_period(start_app, server, arguments):
    proceed = threading.Event()
    server.reply(Reply(encode_event("Hel"), proceed, *encode_response("lo")))
    app = start_app(*arguments)
    responses = {route: app.send_request(route, route) for route in ROUTES}
    wait_until(lambda: len(server.requests) == len(ROUTES), 60)
    app.begin_shutdown()
    threading.Timer(1, proceed.set).start()
    app.process.wait(60)
    assert "event: done" in responses["sse"].result().text
    assert [app.read_turn(route) for route in ROUTES] == [("completed", ["Question", "Hello"])] * len(ROUTES)
    assert app.read_reserved_tokens() == 0


@pytest.mark.parametrize("has_timeout", [False, True])
def test_answers_that_exceed_the_grace_period_are_stored_as_stopped(start_app, server, has_timeout):
    server.reply(Reply(encode_event("Hel"), HANG))
    app = start_app("--timeout-graceful-shutdown", "1") if has_timeout else start_app(default_grace=1)
    ids = [(route, f"{route}{number}") for route in ROUTES for number in range(3)]
    for route, conversation_id in ids:
        app.send_request(route, conversation_id)
    wait_until(lambda: len(server.requests) == len(ids), 60)
    app.begin_shutdown()
    app.process.wait(60)
    for route, conversation_id in ids:
        texts = ["Question", "Hel"] if route in ("sse", "subscribe") else ["Question"]
        assert app.read_turn(conversation_id) == ("stopped", texts)
    assert app.read_reserved_tokens() == 0


@pytest.mark.parametrize("route", ROUTES)
def test_must_finish_tool_continues_after_the_grace_period(start_app, server, route):
    server.reply(Reply(tool_answer(("1", "transfer_money", {}))), Reply(HANG))
    app = start_app("--timeout-graceful-shutdown", "0")
    app.send_request(route, "a")
    wait_until(lambda: app.read_steps() == ["debit"], 60)
    app.begin_shutdown()
    wait_until(lambda: app.read_turn("a")[0] == "stopped", 60)
    app.allow_credit()
    app.process.wait(60)
    assert app.read_steps() == ["debit", "credit", "lifespan ended"]
    assert app.read_turn("a")[1][-1] == "transferred" and len(server.requests) == 1


def test_killed_process_leaves_the_question_and_each_finished_result(start_app, server):
    server.reply(Reply(tool_answer(("1", "look_up_balance", {}), ("2", "transfer_money", {}))))
    app = start_app()
    app.send_request("sse", "a")
    wait_until(lambda: app.read_steps() == ["debit"] and "100" in app.read_turn("a")[1], 60)
    app.process.kill()
    app.process.wait(60)
    status, (question, _, balance, transfer) = app.read_turn("a")
    assert (status, question, balance) == ("unfinished", "Question", "100")
    assert "may have taken effect" in transfer and app.store.pending_calls("a") == ()
