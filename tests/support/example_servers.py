"""The example servers, started by the commands in the docs."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.server import Server, wait_until

ROOT = Path(__file__).parents[2]
RECIPES_PAGE = ROOT / "docs/recipes.md"


class ExampleServer:
    """Runs the documented command that contains `name` on a free port. Later `arguments` override its own."""

    def __init__(self, name, *arguments, page=RECIPES_PAGE, **environment):
        blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        [line] = [line for line in "".join(blocks).splitlines() if name in line]
        program, *documented_arguments = shlex.split(line)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url, self.environment = f"http://127.0.0.1:{self.port}", environment
        port_option = "--server.port" if program == "streamlit" else "--port"
        executable = Path(sys.executable).with_name(program)
        self.command = [executable, *documented_arguments, *arguments, port_option, str(self.port)]

    def start(self):
        environment = os.environ | self.environment
        self.process = subprocess.Popen(self.command, cwd=ROOT, env=environment, process_group=0)
        try:
            wait_until(self.is_listening, 180)
        except BaseException:
            self.kill()
            raise
        return self

    def is_listening(self):
        assert self.process.poll() is None, f"{self.command} exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        """Kill the process and its workers."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


@contextmanager
def run_example_server(name, **environment):
    """Run the documented command that contains `name`, and yield the server's URL."""
    with ExampleServer(name, **environment) as server:
        yield server.url


@pytest.fixture(scope="module")
def module_provider():
    with Server() as server:
        yield server


@pytest.fixture
def provider(module_provider):
    """The mock provider. It is shared by a module's tests, and its request log is cleared for each."""
    module_provider.requests.clear()
    return module_provider


def build_environment(provider):
    return {
        "REACTIVE_CHAT_MODEL": "openai:gpt-test",
        "OPENAI_BASE_URL": f"{provider.url}/v1",
        "OPENAI_API_KEY": "sk-test-key",
    }


def get_message_texts(request):
    """Return the content of each message in `request`, except system messages."""
    return [message["content"] for message in request.json["messages"] if message["role"] != "system"]
