"""The library's types, as mypy, pyright and an editor's completion see them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reactive_chat import Options

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def project(tmp_path):
    shutil.copy(ROOT / "tests" / "typed_program.py", tmp_path)
    settings = {
        "typeCheckingMode": "strict",
        "reportUnnecessaryTypeIgnoreComment": True,
        "extraPaths": [str(ROOT)],
    }
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = True\nmypy_path = {ROOT}\nfollow_imports = silent")
    return tmp_path


@pytest.mark.parametrize(
    "checker", [["mypy"], ["pyright", "--pythonpath", sys.executable]], ids=lambda command: command[0]
)
def test_a_typical_program_has_exact_types(checker, project, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Disables the online version check.
    command = [sys.executable, "-m", *checker, "typed_program.py"]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_options_complete_in_an_editor(project, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")
    text, uri = (
        "from reactive_chat import chat_model\nchat_model().stream('Hi', )",
        (project / "a.py").as_uri(),
    )
    command = [sys.executable, "-m", "pyright.langserver", "--stdio"]

    def send_message(method, params, **fields):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **fields}).encode()
        server.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        server.stdin.flush()

    def send_request(method, params):
        send_message(method, params, id=method)
        while True:
            content_length = int(server.stdout.readline().split(b":")[1])
            if (message := json.loads(server.stdout.read(content_length + 2))).get("id") == method:
                return message["result"]

    with subprocess.Popen(command, cwd=project, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        workspaces = [{"uri": project.as_uri(), "name": "project"}]
        send_request("initialize", {"capabilities": {}, "workspaceFolders": workspaces})
        send_message("initialized", {})
        send_message("workspace/didChangeConfiguration", {"settings": {}})
        send_message("textDocument/didOpen", {"textDocument": {"uri": uri, "version": 1, "text": text}})
        cursor = {"textDocument": {"uri": uri}, "position": {"line": 1, "character": 26}}
        completions = {item["label"] for item in send_request("textDocument/completion", cursor)["items"]}
        send_message("exit", {})
    assert {f"{name}=" for name in Options.__annotations__} <= completions
