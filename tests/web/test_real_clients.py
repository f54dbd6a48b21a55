"""The npm clients on Node, against real uvicorn."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from tests.support.asgi import serve  # noqa: F401
from tests.support.front_end_app import Service
from tests.support.npm_clients import npm_clients  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("script", ["ai-sdk.test.js", "ag-ui.test.js"])
def test_client_scenarios(npm_clients, serve, script):  # noqa: F811
    service = Service()
    command = ["node", "--test", "--test-timeout=60000", "--test-force-exit", script]
    environment = os.environ | {"SERVICE_URL": serve(service.app)}
    result = subprocess.run(command, cwd=npm_clients, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert service.refunds == [7]


@contextmanager
def run_process(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_worker(listener, store_path):
    command = [sys.executable, "-m", "uvicorn", "--factory", "tests.support.front_end_app:create_app"]
    command += ["--fd", str(listener.fileno()), "--timeout-graceful-shutdown", "3600"]
    environment = os.environ | {"STORE_PATH": str(store_path)}
    with run_process(command, env=environment, pass_fds=[listener.fileno()]) as process:
        yield process


def get_url(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def read_until(lines, text):
    assert any(text in line for line in lines)


def test_shutdown_moves_remote_subscribers_and_keeps_local_ones(npm_clients, tmp_path):  # noqa: F811
    path, question = tmp_path / "store.db", {"role": "user", "parts": [{"type": "text", "text": "wait"}]}
    with (
        socket.create_server(("127.0.0.1", 0)) as producer_socket,
        socket.create_server(("127.0.0.1", 0)) as follower_socket,
        run_worker(producer_socket, path) as producer,
        run_worker(follower_socket, path) as follower,
        httpx.Client(timeout=60, base_url=get_url(follower_socket)) as client,
        client.stream(
            "POST", f"{get_url(producer_socket)}/ai", json={"id": "a", "message": question}
        ) as local,
        client.stream("GET", "/ai/a/stream") as remote,
    ):
        local_lines, remote_lines = local.iter_lines(), remote.iter_lines()
        read_until(remote_lines, "Partial")
        command = ["node", "--experimental-eventsource", "event-source.js", f"{client.base_url}/events/a"]
        with run_process(command, cwd=npm_clients, stdout=subprocess.PIPE, text=True) as event_source:
            assert json.loads(event_source.stdout.readline()) == ["text", {"text": "Partial", "index": 0}]
            producer.terminate()
            follower.terminate()
            follower.wait(60)
            with pytest.raises(httpx.RemoteProtocolError):
                list(remote_lines)
            with run_worker(follower_socket, path):
                client.post("/stop/a").raise_for_status()
                assert list(map(json.loads, event_source.stdout)) == [
                    ["finish", {"reason": "cancelled", "index": 0}],
                    ["done", {}],
                ]
        read_until(local_lines, '"status":"stopped"')
        producer.wait(60)
