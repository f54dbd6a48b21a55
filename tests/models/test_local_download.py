"""The download of a local model, from a loopback server with the API of the Hugging Face Hub."""

import hashlib
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import time
from contextlib import suppress
from threading import Event

import pytest

from reactive_chat import chat_model
from tests.support.local_models import MODEL_NAME, save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CALL = "from reactive_chat import chat_model; _ = chat_model('local:some/model').call('Hi', max_tokens=1)"


class Hub:
    def __init__(self, directory):
        self.directory, self.paths = directory, []
        self.has_sent_half, self.pause_seconds = Event(), 0.7

    def send_response(self, handler):
        self.paths.append(handler.path)
        if handler.path.startswith("/api/"):
            files = [
                {"type": "file", "path": name, "size": 1, "oid": "0"} for name in os.listdir(self.directory)
            ]
            body = json.dumps(
                files if "/tree/" in handler.path else {"id": "some/model", "sha": "0" * 40}
            ).encode()
        else:
            body = (self.directory / handler.path.rpartition("/")[2]).read_bytes()
        handler.send_response(200)
        handler.send_header("X-Repo-Commit", "0" * 40)
        handler.send_header("ETag", hashlib.sha256(body).hexdigest())
        handler.send_header("Content-Length", str(len(body)))
        handler.end_headers()
        if handler.command == "GET":
            handler.wfile.write(body[: len(body) // 2])
            if handler.path.endswith(".safetensors"):
                self.has_sent_half.set()
                time.sleep(self.pause_seconds)
            with suppress(OSError):
                handler.wfile.write(body[len(body) // 2 :])


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    chat_model(f"local:{MODEL_NAME}").call("Hi", max_tokens=1)  # The source of the tokenizer.
    save_tiny_model(tmp_path / "source")
    hub = Hub(tmp_path / "source")
    for method in "do_GET", "do_HEAD":
        monkeypatch.setattr(server.RequestHandlerClass, method, lambda h: hub.send_response(h), raising=False)
    for name in "HF_HUB_CACHE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_OFFLINE", "HF_TOKEN":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return hub


def run_in_terminal(code):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    output = b""
    with subprocess.Popen([sys.executable, "-c", code], stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # Linux reports the end of a terminal's output as EIO.
            while data := os.read(controller, 4096):
                output += data
    os.close(controller)
    assert process.returncode == 0, output
    return output.decode()


def test_a_terminal_shows_progress_and_then_a_cached_model_is_silent_and_offline(hub):
    assert "model.safetensors: 100%" in run_in_terminal(CALL)
    hub.paths.clear()
    assert (run_in_terminal(CALL), hub.paths) == ("", [])


def test_a_notebook_shows_progress_on_stdout(hub):
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CALL)])
    outputs = nbclient.execute(notebook).cells[0].outputs
    assert {output.name for output in outputs} == {"stdout"}, outputs
    assert "model.safetensors: 100%" in "".join(output.text for output in outputs)


def test_sigint_exits_during_a_download_and_the_next_run_completes_it(hub):
    hub.pause_seconds = 600
    process = subprocess.Popen([sys.executable, "-c", CALL], stderr=subprocess.PIPE, text=True)
    assert hub.has_sent_half.wait(60)
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=120)[1]
    assert "KeyboardInterrupt" in errors.splitlines() and errors.count("Traceback") == 1
    hub.pause_seconds = 0
    assert "model.safetensors: 100%" in run_in_terminal(CALL)
