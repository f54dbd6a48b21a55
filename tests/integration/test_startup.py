"""The first request of a process, which imports only what it uses."""

import subprocess
import sys

import pytest

from tests.support.openai_chat import encode_response
from tests.support.server import Reply

UNUSED_LIBRARIES = "click difflib filelock httpcore httpx importlib.metadata pydantic pygments rich sqlite3"
UNUSED_PARTS = """advisors._memory batches flux.multicast operators._stop_at providers.anthropic
    providers.openai_responses resilience stores.base tools.mcp"""
UNUSED_WITHOUT_CLIENT = "advisors client operators._redact providers.schemas.widening tools"


@pytest.fixture
def run_script(server, monkeypatch):
    server.reply(Reply(0.05, *encode_response("Hello")))
    monkeypatch.setenv("REACTIVE_CHAT_MODEL", "openai:gpt-test")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-key")

    def run_script(script):
        command = [sys.executable, "-c", f"import atexit, sys, reactive_chat as rc\n{script}"]
        result = subprocess.run(command, input="", capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    return run_script


@pytest.mark.parametrize(
    ("statement", "unused_parts"),
    [
        ("print(rc.chat_model().call('Hi').text)", f"{UNUSED_PARTS} {UNUSED_WITHOUT_CLIENT}"),
        ("rc.cli.main(['Hi'])", UNUSED_PARTS),
    ],
    ids=["call", "command"],
)
def test_plain_request_imports_no_unused_part(run_script, statement, unused_parts):
    text, *modules = run_script(f"{statement}; print('', *sys.modules)")
    assert text == "Hello"
    unused_modules = {*UNUSED_LIBRARIES.split(), *(f"reactive_chat.{part}" for part in unused_parts.split())}
    assert unused_modules.intersection(modules) == set()


@pytest.mark.slow
@pytest.mark.parametrize("first_use", ["", "rc.chat_model().call('Hi')"], ids=["at exit", "before exit"])
def test_exit_waits_for_a_request_that_an_exit_handler_starts(run_script, first_use):
    script = f"""
atexit.register(lambda: rc.chat_model().stream("Hi").pipe(rc.operators.extract_text()).subscribe(print))
{first_use}
"""
    assert run_script(script) == ["Hello"]
