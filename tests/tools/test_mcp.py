"""MCP tools, against a real server process on both transports."""

import asyncio
import os
import pickle
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from reactive_chat import ChatClient, ChatConnectionError, ConfigurationError, Media, ToolCall, ToolMessage
from reactive_chat.testing import FakeChatModel
from reactive_chat.tools import MCPTools
from tests.support import mcp_server
from tests.support.server import build_json_reply, wait_until

COMMAND = [sys.executable, mcp_server.__file__]
DISCONNECTED_MESSAGE = "The tool's server is not connected."


@contextmanager
def run_server(transport, **settings):
    if transport == "stdio":
        yield MCPTools(COMMAND, env={"KEY": "sesame"}, **settings)
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
    with process:
        try:
            yield MCPTools(url, headers={"x-key": "sesame"}, **settings)
        finally:
            process.kill()


@pytest.fixture(scope="module", params=["stdio", "http"])
def tools(request):
    with run_server(request.param) as server, server as opened:
        yield opened


def build_request(tools, name, arguments="{}"):
    model = FakeChatModel(ToolCall("c1", "function", name, arguments), "Done")
    return ChatClient(model, tools=tools).prompt("Go")


def get_tool_result(run):
    (result,) = [message for message in run.chat_response().messages if isinstance(message, ToolMessage)]
    return result


def call_tool(tools, name, arguments="{}"):
    return get_tool_result(build_request(tools, name, arguments).call())


def is_alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def test_all_pages_are_listed_and_sanitized_names_are_callable(tools):
    names = {tool.spec.description.removeprefix("About "): tool.spec.name for tool in tools}
    assert list(names) == mcp_server.NAMES
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names.values())
    assert names["files_read"] == "files_read"
    assert [
        call_tool(tools, names[name]).text for name in mcp_server.INVALID_NAMES
    ] == mcp_server.INVALID_NAMES


def test_any_thread_or_loop_can_call(tools):
    def add(n):
        request = build_request(tools, "add", f'{{"a": {n}, "b": 1}}')
        return get_tool_result(asyncio.run(request.acall()) if n % 2 else request.call()).text

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add, range(12))) == [str(n + 1) for n in range(12)]


def test_result_content_is_converted(tools):
    picture = call_tool(tools, "picture")
    assert picture.media == (Media("image/png", b"PNG"),)
    assert picture.text == "A dot[Content of type audio/wav is left out.]"
    assert call_tool(tools, "data").text == 'One row\n{"rows":[1]}'
    assert call_tool(tools, "twice").text == '{"rows": [1]}'
    assert call_tool(tools, "key").text == "sesame"


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("refuse", "{}", "No such city"),
        ("reject", "{}", "city is required"),
        ("add", "[1]", "valid JSON"),
    ],
)
def test_errors_go_to_the_model(tools, name, arguments, expected):
    result = call_tool(tools, name, arguments)
    assert result.is_error and expected in result.text


def test_disposal_cancels_the_call_on_the_server(tools, tmp_path):
    marker_path = tmp_path / "mark"
    subscription = build_request(tools, "slow", f'{{"mark": "{marker_path}"}}').stream().content().subscribe()
    wait_until(marker_path.exists, seconds=10)
    subscription.dispose()
    wait_until(lambda: marker_path.read_text() == "cancelled", seconds=10)


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_calls_fail_after_the_server_exits(transport):
    with run_server(transport) as server, server as tools:
        results = [call_tool(tools, "die"), call_tool(tools, "pid")]
    assert [(result.is_error, result.text) for result in results] == [(True, DISCONNECTED_MESSAGE)] * 2


def test_async_exit_ends_the_process_and_pending_calls(tmp_path):
    async def main():
        async with MCPTools(COMMAND) as tools:
            pid = get_tool_result(await build_request(tools, "pid").acall()).text
            slow = asyncio.create_task(build_request(tools, "slow", f'{{"mark": "{tmp_path}/mark"}}').acall())
            await asyncio.to_thread(wait_until, (tmp_path / "mark").exists, seconds=10)
            assert is_alive(pid)
        assert not is_alive(pid)
        assert (
            get_tool_result(await slow).text
            == get_tool_result(await build_request(tools, "pid").acall()).text
            == DISCONNECTED_MESSAGE
        )

    asyncio.run(main())


def test_approval_timeout_only_and_prefix_options(tmp_path):
    with MCPTools(COMMAND, only=["add", "slow"], prefix="my_", needs_approval=["add"], timeout=1) as tools:
        assert [tool.spec.name for tool in tools] == ["my_add", "my_slow"]
        assert "timed out" in call_tool(tools, "my_slow", f'{{"mark": "{tmp_path}/mark"}}').text
        request = build_request(tools, "my_add", '{"a": 1, "b": 2}')
        (pending,) = request.call().chat_response().messages
        assert get_tool_result(request.messages(pending).approve("c1").call()).text == "3"


def test_unknown_approval_name_is_an_error():
    with pytest.raises(ConfigurationError, match="Did you mean 'die'"):
        MCPTools(COMMAND, needs_approval=["dye"]).__enter__()


@pytest.mark.slow
def test_a_worker_opens_its_own_session_which_ends_at_exit():
    with MCPTools(COMMAND, env={"LINGER": "1"}) as tools:
        parent_pid, request = call_tool(tools, "pid").text, pickle.dumps(build_request(tools, "pid"))
    program = (
        "import pickle, sys; print(pickle.load(sys.stdin.buffer).call().chat_response().messages[1].text)"
    )
    worker = subprocess.run([sys.executable, "-c", program], input=request, stdout=subprocess.PIPE)
    assert int(worker.stdout) != int(parent_pid)
    assert not is_alive(worker.stdout) and not is_alive(parent_pid)


@pytest.mark.parametrize(
    ("command", "seconds", "cause"),
    [
        (["no-such-program"], 30, "No such file"),
        ([sys.executable, "-c", "exit(3)"], 30, "closed"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], 0.3, "connect_timeout"),
    ],
)
def test_startup_failure_is_a_connection_error(command, seconds, cause):
    with pytest.raises(ChatConnectionError, match=cause):
        MCPTools(command, connect_timeout=seconds).__enter__()


def test_connection_error_omits_url_credentials():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ChatConnectionError, match=host) as caught:
            MCPTools(f"http://me:sesame@{host}/mcp?key=sesame").__enter__()
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("server", "settings"),
    [
        ("python server.py", {}),
        ([], {}),
        (COMMAND, {"headers": {"a": "b"}}),
        (COMMAND, {"only": "add"}),
        (COMMAND, {"timeout": "5"}),
    ],
)
def test_invalid_settings_are_rejected(server, settings):
    with pytest.raises(ConfigurationError):
        MCPTools(server, **settings)


def test_http_error_includes_the_status(server):
    server.reply(build_json_reply({"error": "no"}, 401))
    with pytest.raises(ChatConnectionError, match="HTTP 401 Unauthorized"):
        MCPTools(f"{server.url}/mcp").__enter__()


def test_unopened_server_is_rejected():
    with pytest.raises(ConfigurationError, match="with MCPTools"):
        build_request(MCPTools(COMMAND), "add")


def test_progress_notifications_are_tool_progress(tools):
    chunks = build_request(tools, "add", '{"a": 1, "b": 2, "progress": true}').stream().chat_response()
    [event] = [event for chunk in chunks for event in chunk.tool_events]
    assert (event.data, event.is_progress) == ({"progress": 1, "total": 2, "message": "half"}, True)
