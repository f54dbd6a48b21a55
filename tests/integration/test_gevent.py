"""The blocking API after gevent's `patch_all()`, in scripts and in Flask on gunicorn."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import httpx
import pytest

from tests.support.example_servers import ROOT, build_environment
from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import HANG, Reply, Server, wait_until
from tests.transport.conftest import tls_server  # noqa: F401

PATCH = "from gevent import monkey; monkey.patch_all()\n"
IMPORT = "from reactive_chat import *; model = chat_model(retries=0)\n"
PRELUDES = {
    "patch first": PATCH + IMPORT,
    "import first": IMPORT + PATCH,
    "package first": "import reactive_chat\n" + PATCH + IMPORT,
    "call first": IMPORT + "model.call('a')\n" + PATCH,
}


def echo_last_message(request):
    """Answer with the last message, one letter for each chunk. Pass it to the tool first, if there is one."""
    message = request.json["messages"][-1]
    if message["content"] == "hang":
        return Reply(encode_event("a"), HANG)
    if "tools" in request.json and message["role"] == "user":
        function = {"name": "echo", "arguments": json.dumps({"text": message["content"]})}
        event = encode_event({"tool_calls": [{"index": 0, "id": "c", "function": function}]})
        return Reply(event, *encode_response(finish="tool_calls"))
    return Reply(step for event in encode_response(*message["content"]) for step in (event, 0.001))


def get_environment(provider):
    return os.environ | build_environment(provider) | {"PYTHONPATH": str(ROOT)}


def run_script(provider, prelude, code):
    provider.reply(echo_last_message)
    command = [sys.executable, "-W", "ignore", "-c", PRELUDES[prelude] + dedent(code)]
    result = subprocess.run(
        command, env=get_environment(provider), capture_output=True, text=True, timeout=60
    )
    assert (result.stderr, result.returncode) == ("", 0)
    return result.stdout.split()


@pytest.fixture(scope="module", params=[[], ["--preload"]], ids=["patch first", "import first"])
def application(request, tmp_path_factory):
    with Server() as provider, socket.create_server(("127.0.0.1", 0)) as listener:
        provider.reply(echo_last_message)
        provider.url = provider.url.replace("127.0.0.1", "localhost")  # Requires a DNS lookup.
        directory = tmp_path_factory.mktemp("gunicorn")
        options = ["--worker-class", "gevent", "--bind", f"fd://{listener.fileno()}", "--no-control-socket"]
        with (
            subprocess.Popen(
                [sys.executable, "-m", "gunicorn", *options, *request.param, "tests.support.gevent_app:app"],
                env=get_environment(provider),
                cwd=directory,
                pass_fds=[listener.fileno()],
            ) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client,
        ):
            try:
                assert client.get("/thread").json()["is_patched"]
                yield client, provider
            finally:
                client.close()
                process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    "route", ["call", "for", "subscribe", "operators", "tool", "async-tool", "asyncio", "memory", "batch"]
)
def test_concurrent_requests_get_their_own_answers(application, route):
    client, _ = application
    paths = [f"/{name}/text{index}{name}" for index in range(12) for name in (route, "call")]
    with ThreadPoolExecutor(12) as pool:
        texts = [response.text for response in pool.map(client.get, paths)]
    assert texts == [path.rpartition("/")[2] for path in paths]


def test_open_stream_does_not_block_the_worker(application):
    client, provider = application
    with client.stream("GET", "/for/hang") as response:
        chunks = response.iter_text()
        assert next(chunks) == "a"
        connection = provider.sockets[provider.requests[-1].connection]
        assert client.get("/call/b").text == "b"
        connection.shutdown(socket.SHUT_RDWR)  # Ends the stream.


@pytest.mark.parametrize("prelude", PRELUDES)
def test_tls_requests_and_exit(tls_server, prelude):  # noqa: F811
    code = """
        import gevent
        print(*[job.value.text for job in gevent.joinall([gevent.spawn(model.call, "b") for _ in range(3)])])
        model.stream("c").pipe(operators.aggregate()).subscribe(lambda response: print(response.text))
    """
    assert run_script(tls_server, prelude, code) == ["b", "b", "b", "c"]


@pytest.mark.parametrize("prelude", PRELUDES)
def test_killed_greenlet_closes_its_request(server, prelude):
    code = """
        import gevent, gevent.event
        started = gevent.event.Event()
        job = gevent.spawn(lambda: [started.set() for _ in model.stream("hang")])
        started.wait()
        job.kill()
        print(model.call("b").text)
    """
    assert run_script(server, prelude, code) == ["b"]
    wait_until(server.requests[-2].client_disconnected.is_set)


def test_forked_child_does_not_read_the_streams_of_its_parent(server):
    code = """
        import os
        chunks = iter(model.stream("x" * 200))
        text = next(chunks).text
        if (child := os.fork()) == 0:
            os._exit(model.call("y" * 200).text != "y" * 200)
        print(len(text + "".join(chunk.text for chunk in chunks)), os.waitpid(child, 0)[1])
    """
    assert run_script(server, "patch first", code) == ["200", "0"]


@pytest.mark.parametrize("prelude", ["patch first", "import first"])
def test_mcp_server_over_stdio(server, prelude):
    code = """
        import sys
        from reactive_chat.tools import MCPTools
        source = "from mcp.server import MCPServer; server = MCPServer('s', log_level='ERROR')\\n"
        source += "@server.tool()\\ndef echo(text: str) -> str: return text * 2\\nserver.run()"
        with MCPTools([sys.executable, "-c", source]) as tools:
            print(ChatClient(model, tools=tools).prompt("b").call().content())
    """
    assert run_script(server, prelude, code) == ["bb"]
