"""The example service: its React page in Chromium, two worker processes and PostgreSQL."""

import json
import os
import re
import shlex
import signal
import subprocess
import threading

import httpx
import pytest
from playwright.sync_api import expect

from tests.support import example_servers
from tests.support.chat_page import expect_messages, send_message, start_answer
from tests.support.example_servers import ROOT, ExampleServer, build_environment, get_message_texts
from tests.support.npm_clients import CLIENTS_DIRECTORY, npm_clients  # noqa: F401
from tests.support.openai_chat import DONE, encode_event, encode_response, encode_usage
from tests.support.proxy import run_proxy
from tests.support.server import Reply, build_json_reply, wait_until

DIRECTORY = ROOT / "docs/examples/chat_service"
PACKAGE = json.loads((DIRECTORY / "package.json").read_text())
TIMEOUT_SECONDS = 60
expect.set_options(timeout=TIMEOUT_SECONDS * 1000)

provider, module_provider = example_servers.provider, example_servers.module_provider


@pytest.fixture(scope="module")
def create_server(module_provider, postgres_url, npm_clients):  # noqa: F811
    """Run the page's build script with the tests' packages, and return a factory of servers."""
    modules = npm_clients / "node_modules"
    program, *arguments = shlex.split(PACKAGE["scripts"]["build"])
    build_environment_variables = os.environ | {"NODE_PATH": str(modules)}
    subprocess.run(
        [modules / ".bin" / program, *arguments], cwd=DIRECTORY, env=build_environment_variables, check=True
    )
    environment = build_environment(module_provider) | {
        "DATABASE_URL": postgres_url,
        "SESSION_SECRET": "test",
    }
    page = ROOT / "docs/deployment.md"
    return lambda *arguments: ExampleServer("service:app", *arguments, page=page, **environment)


@pytest.fixture(scope="module")
def workers(create_server):
    """Each worker has its own port, so that a test decides which one gets a request."""
    with create_server("--workers", "1") as producer, create_server("--workers", "1") as other:
        yield producer, other


@pytest.fixture
def proxy(workers):
    """Runs start on the first worker. Every other request goes to the second."""
    producer, other = workers
    with run_proxy(lambda _, path: producer.url if path == "/api/chat" else other.url) as running_proxy:
        yield running_proxy


@pytest.fixture
def page(browser, proxy):
    with browser.new_context() as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        page = context.new_page()
        page.goto(proxy.url)
        yield page
        assert errors == []


def expect_ended(page, *texts):
    """Expect `texts` and no running answer, also after a reload."""
    for _ in range(2):
        expect_messages(page, *texts)
        expect(page.get_by_role("button", name="Stop")).to_be_hidden()
        expect_messages(page, *texts)
        page.reload()


def build_call_reply(name):
    call = {"index": 0, "id": "call-1", "function": {"name": name, "arguments": '{"order_id": 7}'}}
    return Reply(encode_event({"tool_calls": [call]}), *encode_response(finish="tool_calls"))


def get_worker_urls(proxy, path_suffix):
    return {url for _, path, url in proxy.requests if path.endswith(path_suffix)}


def test_the_page_is_built_with_the_package_versions_that_it_declares():
    tested = json.loads((CLIENTS_DIRECTORY / "package.json").read_text())["dependencies"]
    assert (PACKAGE["dependencies"] | PACKAGE["devDependencies"]).items() <= tested.items()


def test_another_worker_resumes_after_a_reload_and_serves_the_history(page, provider, proxy, workers):
    resume = start_answer(page, provider, Reply(*encode_response("Three")))
    page.reload()
    expect_messages(page, "a", "One")
    resume.set()
    expect_ended(page, "a", "One two")
    send_message(page, "b")
    expect_ended(page, "a", "One two", "b", "Three")
    assert [*map(get_message_texts, provider.requests)] == [["a"], ["a", "One two", "b"]]
    assert [get_worker_urls(proxy, path) for path in ("/api/chat", "/stream")] == [{w.url} for w in workers]


def test_another_worker_stops_the_run(page, provider, proxy, workers):
    start_answer(page, provider)
    page.get_by_role("button", name="Stop").click()
    assert provider.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)
    expect(page.locator(".status")).to_have_text("Stopped")
    expect_ended(page, "a", "One")
    expect(page.locator(".status")).to_have_text("Stopped")
    assert get_worker_urls(proxy, "/stop") == {workers[1].url}


def test_another_worker_steers_the_run(page, provider, proxy, workers):
    start_answer(page, provider, Reply(*encode_response("Two")))
    send_message(page, "b")
    expect_ended(page, "a", "One", "b", "Two")
    assert get_message_texts(provider.requests[1]) == ["a", "One", "b"]
    assert get_worker_urls(proxy, "/steer") == {workers[1].url}


def test_a_tool_shows_its_progress(page, provider):
    provider.reply(build_call_reply("track_order"), Reply(*encode_response("Tomorrow")))
    page.evaluate("""() => {
        window.texts = [];
        const record = () => texts.push(document.querySelector(".tool")?.textContent);
        new MutationObserver(record).observe(document, {subtree: true, childList: true, characterData: true});
    }""")
    send_message(page, "a")
    expect_messages(page, "a", "Tomorrow")
    assert "Asking the" in page.evaluate("texts.join()")
    expect_ended(page, "a", "Tomorrow")
    expect(page.locator(".tool")).to_contain_text("Order 7 arrives tomorrow.")
    assert get_message_texts(provider.requests[1])[-1] == "Order 7 arrives tomorrow."


@pytest.mark.parametrize("decision", ["Approve", "Deny"])
def test_a_decision_after_a_reload_reaches_another_worker(page, provider, proxy, workers, decision):
    resume = threading.Event()
    provider.reply(
        build_call_reply("refund_order"), Reply(encode_event("Do"), resume, *encode_response("ne"))
    )
    send_message(page, "a")
    expect(page.get_by_role("button", name=decision)).to_be_visible()
    proxy.select_upstream = lambda *_: workers[1].url
    page.reload()
    page.get_by_role("button", name=decision).click()
    expect_messages(page, "a", "Do")
    page.reload()
    expect_messages(page, "a", "Do")
    resume.set()
    expect_ended(page, "a", "Done")
    expect(page.locator(".tool")).to_have_count(1)
    expect(page.locator(".tool button")).to_have_count(0)
    [_, request] = provider.requests
    assert (get_message_texts(request)[-1] == "Order 7 was refunded.") == (decision == "Approve")


def test_the_budget_of_a_user_holds_on_every_worker(page, provider, proxy, workers):
    provider.reply(Reply(encode_event("One", finish="stop"), encode_usage(100_000, 1), DONE))
    send_message(page, "a")
    expect_ended(page, "a", "One")
    proxy.select_upstream = lambda *_: workers[1].url
    page.goto(proxy.url)
    send_message(page, "b")
    expect(page.get_by_role("alert")).to_have_text("The budget is exhausted.")
    assert len(provider.requests) == 1


def test_a_user_has_no_access_to_the_chat_of_another(page, provider, workers):
    resume = start_answer(page, provider)
    path = f"/api/chat/{page.url.partition('?chat=')[2]}"
    with httpx.Client(base_url=workers[1].url, timeout=TIMEOUT_SECONDS) as stranger:
        assert stranger.get(f"{path}/messages").status_code == 401
        stranger.post("/api/session")
        assert stranger.get(f"{path}/messages").json() == []
        assert stranger.get(f"{path}/stream").status_code == 204
        assert stranger.post(f"{path}/stop").status_code == 404
        assert stranger.post(f"{path}/steer", json={"text": "b"}).status_code == 404
    resume.set()
    expect_ended(page, "a", "One two")


def test_a_blank_steering_message_is_rejected(page, provider, proxy):
    start_answer(page, provider)
    path = f"{proxy.url}/api/chat/{page.url.partition('?chat=')[2]}"
    assert page.request.post(f"{path}/steer", data={"text": " "}).status == 422
    assert page.request.post(f"{path}/stop").ok
    expect_ended(page, "a", "One")


def test_a_deploy_lets_a_run_finish(page, provider, workers):
    producer = workers[0]
    resume = start_answer(page, provider)
    page.reload()  # The producer now has no connection that would delay its exit.
    expect_messages(page, "a", "One")
    producer.process.send_signal(signal.SIGTERM)
    wait_until(lambda: not producer.is_listening())
    resume.set()
    expect_ended(page, "a", "One two")
    producer.process.wait(TIMEOUT_SECONDS)
    producer.start()
    assert len(provider.requests) == 1


def test_a_run_that_outlasts_the_grace_period_is_stored_and_marked(
    page, provider, proxy, workers, create_server
):
    with create_server("--workers", "1", "--timeout-graceful-shutdown", "1") as old_worker:
        proxy.select_upstream = lambda *_: old_worker.url
        start_answer(page, provider, Reply(*encode_response("Two")))
        proxy.select_upstream = lambda *_: workers[1].url
        old_worker.process.send_signal(signal.SIGTERM)
        old_worker.process.wait(TIMEOUT_SECONDS)
    expect(page.locator(".status")).to_have_text(re.compile("Stopped|Incomplete"))
    send_message(page, "b")
    expect_ended(page, "a", "One", "b", "Two")
    assert get_message_texts(provider.requests[1]) == ["a", "One", "b"]


@pytest.mark.parametrize("is_question_lost", [False, True])
def test_the_page_reconnects_after_a_network_drop(page, provider, proxy, is_question_lost):
    expect(page.get_by_label("Message")).to_be_visible()
    if is_question_lost:
        provider.reply(Reply(*encode_response("One two")))
        proxy.go_offline()
        send_message(page, "a")
    else:
        resume = start_answer(page, provider)
        proxy.go_offline()
        resume.set()
    expect(page.get_by_role("alert")).to_be_visible()
    proxy.is_offline = False
    expect_ended(page, "a", "One two")
    assert len(provider.requests) == 1


def test_the_page_retries_the_502_of_a_proxy_but_not_that_of_the_model(page, provider):
    provider.reply(Reply(*encode_response("One")), build_json_reply({}, status=401))
    page.route("**/api/chat", lambda route: route.fulfill(status=502, body="Bad Gateway"), times=1)
    send_message(page, "a")
    expect_ended(page, "a", "One")
    send_message(page, "b")
    expect(page.get_by_role("alert")).to_have_text("The model failed to answer.")


def test_the_answer_of_a_killed_worker_is_marked_as_incomplete(page, provider, workers):
    start_answer(page, provider, Reply(*encode_response("Two")))
    workers[0].kill()
    workers[0].start()
    for _ in range(2):
        expect(page.locator(".status")).to_have_text("Incomplete")
        expect_messages(page, "a", "One")
        page.reload()
    send_message(page, "b")
    expect(page.locator(".text").last).to_have_text("Two")


def test_the_documented_command_serves_the_page(browser, provider, create_server):
    provider.reply(Reply(*encode_response("One")))
    with create_server() as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url, timeout=TIMEOUT_SECONDS * 1000)
        send_message(page, "a")
        expect_ended(page, "a", "One")
