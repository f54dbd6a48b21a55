"""Each page's Python examples run in order, as one program, against a loopback server."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from markdown_it import MarkdownIt

from tests import reference
from tests.support import installs
from tests.support.example_servers import ExampleServer, build_environment, get_message_texts
from tests.support.openai_chat import DONE, encode_event, encode_response
from tests.support.server import Reply, build_json_reply

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL_PAGE = ROOT / "docs/tutorial.md"
# A page's examples can import only these, so a test dependency cannot mask one missing from an extra.
PAGE_REQUIREMENTS = {
    "advisors": "reactive-chat[tools]",
    "batches": "reactive-chat[data,tools]",
    "budgets": "reactive-chat[cost]",
    "front-ends": "reactive-chat[tools,web] fastapi",
    "local": "reactive-chat[local]",
    "mcp": "reactive-chat[mcp]",
    "memory": "reactive-chat[tools]",
    "notebooks": "reactive-chat[notebook]",
    "observability": "reactive-chat[telemetry] opentelemetry-sdk",
    "recipes": "reactive-chat[web] fastapi flask streamlit",
    "scaling": "reactive-chat[redis]",
    "stores": "reactive-chat[postgres]",
    "structured-output": "reactive-chat[tools]",
    "timelines": "reactive-chat[notebook]",
    "tools": "reactive-chat[tools]",
    "tutorial": "reactive-chat[tools,web] fastapi uvicorn",
    "web": "reactive-chat[web] fastapi",
}


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_program(source, directory, environment):
    """Run `source` in a new interpreter, and return its stdout."""
    program = directory / "example.py"
    program.write_text(source)
    result = subprocess.run(
        [sys.executable, program], cwd=directory, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, server, tmp_path):
    server.reply(Reply(*encode_response("Air", " scatters", " blue", " light.")))
    requirements = PAGE_REQUIREMENTS.get(page.stem, "reactive-chat").split()
    source = installs.build_import_restriction(*requirements) + "\n".join(extract_examples(page))
    run_program(source, tmp_path, build_environment(server))


def post_question(server, conversation_id, text):
    """Return the (name, data) pairs of the server-sent events that the tutorial's server responds with."""
    body = {"conversation_id": conversation_id, "text": text}
    response = httpx.post(f"{server.url}/chat", json=body, timeout=60, trust_env=False)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    events = re.findall(r"^event: (\w+)\r?\ndata: (.*)", response.text, re.MULTILINE)
    return [(name, json.loads(data)) for name, data in events]


@pytest.mark.slow
def test_tutorial_server_calls_the_tool_persists_history_and_falls_back(server, tmp_path):
    function = {"name": "get_order_status", "arguments": '{"order_number": 1042}'}
    tool_call = {"index": 0, "id": "call-1", "type": "function", "function": function}
    server.reply(
        Reply(encode_event({"tool_calls": [tool_call]}), encode_event(finish="tool_calls"), DONE),
        Reply(*encode_response("It was", " shipped on Monday.")),
        Reply(*encode_response("You are welcome.")),
        build_json_reply({"error": {"message": "Unavailable"}}, 503, {"x-should-retry": "false"}),
        Reply(*encode_response("Hello.")),
    )
    (tmp_path / "support.py").write_text(extract_examples(TUTORIAL_PAGE)[-1])
    environment = build_environment(server) | {"FALLBACK_MODEL": "openai:gpt-backup"}
    support_server = ExampleServer("support:app", "--app-dir", tmp_path, page=TUTORIAL_PAGE, **environment)

    with support_server:
        events = post_question(support_server, "ada", "Where is order 1042?")
    assert [data["text"] for name, data in events if name == "text"] == ["It was", " shipped on Monday."]
    assert [data["reason"] for name, data in events if name == "finish"] == ["tool_calls", "stop"]
    assert events[-1] == ("done", {})
    assert server.requests[0].json["tools"][0]["function"]["name"] == "get_order_status"
    assert get_message_texts(server.requests[1])[-1] == "shipped on Monday"

    with support_server:  # A new process, which must read the history from the SQLite file.
        post_question(support_server, "ada", "Thanks")
        events = post_question(support_server, "bob", "Hi")
    question, _, *later_texts = get_message_texts(server.requests[2])
    assert question == "Where is order 1042?"
    assert later_texts == ["shipped on Monday", "It was shipped on Monday.", "Thanks"]
    assert [request.json["model"] for request in server.requests[3:]] == ["gpt-test", "gpt-backup"]
    assert get_message_texts(server.requests[4]) == ["Hi"]
    assert events[0] == ("text", {"text": "Hello.", "index": 0})


@pytest.mark.slow
@pytest.mark.timeout(900)  # It may download the model, and generates eight answers on the CPU.
def test_tutorial_runs_on_the_local_model_without_tools(tmp_path):
    source = "\n".join(extract_examples(TUTORIAL_PAGE)).replace("tools = [get_order_status]", "tools = []")
    source += """
from fastapi.testclient import TestClient
print(TestClient(app).post("/chat", json={"conversation_id": "ada", "text": "Hi"}).text)
"""
    output = run_program(source, tmp_path, {"REACTIVE_CHAT_MODEL": "local:"})
    assert "Jane Austen" in output  # Only the history gives the model this name.
    assert "event: text" in output and "event: done" in output


@cache
def parse_page(page):
    """Return the anchors of the page's headings, as GitHub generates them, and its link targets."""
    tokens = MarkdownIt().parse(page.read_text())
    anchors, targets, slug_counts = set(), [], Counter()
    for previous, token in pairwise(tokens):
        children = token.children or ()
        targets += filter(None, (child.attrGet("href") or child.attrGet("src") for child in children))
        if previous.type == "heading_open":
            title = "".join(child.content for child in children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
    return anchors, targets


def is_broken_link(page, target):
    url = urlsplit(target)
    if url.scheme:
        return False
    path = (page.parent / url.path).resolve() if url.path else page
    return not path.exists() or bool(url.fragment and url.fragment not in parse_page(path)[0])


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    _, targets = parse_page(page)
    assert [target for target in targets if is_broken_link(page, target)] == []


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_is_up_to_date():
    assert reference.OUTPUT_PATH.read_text() == reference.render_page(), "Run: python -m tests.reference"
