"""The example chat app, started by its documented command and driven in Chromium."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from reactive_chat.stores import SQLiteStore
from tests.support import example_servers
from tests.support.chat_page import expect_messages, send_message, start_answer
from tests.support.example_servers import ExampleServer, build_environment, get_message_texts
from tests.support.openai_chat import encode_event, encode_response
from tests.support.proxy import run_proxy
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply, wait_until

TIMEOUT_SECONDS = 60
expect.set_options(timeout=TIMEOUT_SECONDS * 1000)

provider, module_provider = example_servers.provider, example_servers.module_provider


@pytest.fixture(scope="module")
def database_path(tmp_path_factory):
    return tmp_path_factory.mktemp("chat_app") / "chat.db"


@pytest.fixture(scope="module")
def app(module_provider, database_path):
    environment = build_environment(module_provider)
    with ExampleServer("chat_app/app.py", "--database", database_path, **environment) as server:
        yield server


@pytest.fixture
def proxy(app):
    with run_proxy(lambda method, path: app.url) as running_proxy:
        yield running_proxy


@pytest.fixture
def page(browser, proxy):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda request: request.url.startswith(proxy.url) or errors.append(request.url))
        context.on(
            "console", lambda message: "Security Policy" in message.text and errors.append(message.text)
        )
        page = context.new_page()
        page.goto(proxy.url)
        yield page
        assert errors == []


@pytest.fixture
def http_client(app):
    with httpx.Client(base_url=app.url, headers={"origin": app.url}, timeout=TIMEOUT_SECONDS) as client:
        client.get("/conversation")
        yield client


def post_message(http_client, text, idempotency_key="1", **headers):
    return http_client.post("/messages", content=text, headers={"idempotency-key": idempotency_key} | headers)


def expect_completed(page):
    expect(page.locator("article").last.locator(".usage")).to_have_text(re.compile(r" in · ~?\d+ out$"))


def open_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def get_stored_texts(page, database_path):
    [cookie] = page.context.cookies()
    return [message.text for message in SQLiteStore(database_path).messages(cookie["value"])]


def test_an_answer_streams_and_ends_with_its_usage(page, provider):
    resume = threading.Event()
    provider.reply(Reply(encode_event("One"), resume, *encode_response("\n\ntwo\u2028", "é🙂")))
    send_message(page, "Hi")
    expect_messages(page, "Hi", "One")
    resume.set()
    expect(page.locator(".usage")).to_have_text("5 tokens in · 2 out")
    assert page.locator(".assistant .text p").all_text_contents() == ["One", "two\u2028é🙂"]
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()


def test_a_reload_and_a_second_tab_show_the_whole_answer(page, provider):
    resume = start_answer(page, provider)
    page.reload()
    tabs = page, open_tab(page)
    for tab in tabs:
        expect_messages(tab, "a", "One")
        expect(tab.get_by_role("button", name="Stop")).to_be_visible()
    resume.set()
    for tab in tabs:
        expect_completed(tab)
        expect_messages(tab, "a", "One two")
    assert len(provider.requests) == 1


@pytest.mark.parametrize("ends_while_offline", [False, True])
def test_the_whole_answer_is_shown_after_a_network_drop(
    page, provider, proxy, database_path, ends_while_offline
):
    resume = start_answer(page, provider)
    proxy.go_offline()
    expect(page.get_by_role("status")).to_contain_text("Reconnecting")
    expect(page.locator(".assistant")).to_have_attribute("aria-busy", "true")
    if ends_while_offline:
        resume.set()
        wait_until(lambda: get_stored_texts(page, database_path))
    proxy.is_offline = False
    expect(page.locator("#notice")).to_be_empty()
    resume.set()
    expect_completed(page)
    expect_messages(page, "a", "One two")
    assert len(provider.requests) == 1


def test_a_restart_keeps_the_conversation_and_marks_the_killed_answer(page, provider, app):
    provider.reply(Reply(*encode_response("Zero")), Reply(encode_event("One"), HANG))
    send_message(page, "a")
    expect_completed(page)
    send_message(page, "b")
    expect_messages(page, "a", "Zero", "b", "One")
    app.kill()
    expect(page.get_by_role("status")).to_contain_text("Reconnecting")
    app.start()
    for _ in range(2):
        expect(page.get_by_role("alert")).to_be_visible()
        expect(page.locator(".usage")).to_have_text("incomplete")
        expect_messages(page, "a", "Zero", "b", "One")
        page.reload()
    provider.reply(Reply(*encode_response("Two")))
    page.get_by_role("button", name="Retry").click()
    expect_messages(page, "a", "Zero", "b", "Two")
    assert get_message_texts(provider.requests[2]) == ["a", "Zero", "b"]


def test_an_answer_that_ctrl_c_interrupts_is_stored_until_it_is_retried(page, provider, app, database_path):
    start_answer(page, provider)
    app.process.send_signal(signal.SIGINT)
    app.process.wait(TIMEOUT_SECONDS)
    app.start()
    page.reload()
    expect(page.locator(".usage")).to_have_text("incomplete")
    assert get_stored_texts(page, database_path) == ["a", "One"]
    provider.reply(Reply(*encode_response("Two")))
    page.get_by_role("button", name="Retry").click()
    expect_completed(page)
    assert get_stored_texts(page, database_path) == ["a", "Two"]


@pytest.mark.parametrize(
    "stop", [lambda page: page.click("#stop"), lambda page: page.keyboard.press("Escape")]
)
def test_a_stopped_answer_is_still_marked_after_a_reload(page, provider, stop):
    start_answer(page, provider, Reply(*encode_response("Two")))
    stop(page)
    expect(page.locator(".usage")).to_have_text(re.compile(r"^~\d+ tokens in · ~\d+ out · stopped$"))
    assert provider.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)
    expect(page.get_by_label("Message")).to_be_focused()
    page.reload()
    expect(page.locator(".usage")).to_contain_text("stopped")
    send_message(page, "b")
    expect_completed(page)
    page.reload()
    expect_messages(page, "a", "One", "b", "Two")
    expect(page.locator(".usage")).to_have_text(["stopped", "5 tokens in · 1 out"])


def test_a_message_in_mid_answer_steers_the_run(page, provider, proxy, database_path):
    start_answer(page, provider, Reply(*encode_response("Two")))
    other_tab = open_tab(page)
    send_message(page, "b")
    for tab in page, other_tab:
        expect_completed(tab)
        expect_messages(tab, "a", "One", "b", "Two")
    assert provider.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)
    assert get_message_texts(provider.requests[1]) == ["a", "One", "b"]
    assert get_stored_texts(page, database_path) == ["a", "One", "b", "Two"]
    assert len({path for _, path, _ in proxy.requests if path.startswith("/runs/")}) == 1


def test_tabs_agree_after_a_question_and_after_new_chat(page, provider, database_path):
    other_tab = open_tab(page)
    start_answer(page, provider, Reply(*encode_response("Two")))
    expect_messages(other_tab, "a", "One")
    [old_cookie] = page.context.cookies()
    other_tab.get_by_role("button", name="New chat").click()
    for tab in page, other_tab:
        expect(tab.locator("#welcome")).to_be_visible()
    assert provider.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)
    send_message(other_tab, "b")
    for tab in page, other_tab:
        expect_messages(tab, "b", "Two")
    assert get_message_texts(provider.requests[1]) == ["b"]
    assert SQLiteStore(database_path).messages(old_cookie["value"]) == []


@pytest.mark.parametrize("is_steering", [False, True])
def test_a_resent_message_is_stored_once(page, provider, proxy, database_path, is_steering):
    resume = start_answer(page, provider, Reply(*encode_response("Two")))
    if not is_steering:
        resume.set()
        expect_completed(page)
    expected = ["a", "One" if is_steering else "One two", "b", "Two"]

    def lose_response(route):
        route.fetch()
        route.abort()

    page.route("**/messages", lose_response, times=1)
    send_message(page, "b")
    expect(page.get_by_role("status")).to_have_text("The server cannot be reached.")
    wait_until(lambda: get_stored_texts(page, database_path) == expected)
    with page.expect_response("**/conversation"):
        page.keyboard.press("Enter")
    expect_messages(page, *expected)
    expect_completed(page)
    assert (get_stored_texts(page, database_path), len(provider.requests)) == (expected, 2)


def test_concurrent_messages_are_all_stored_in_one_turn(http_client, provider, database_path):
    provider.reply(Reply(encode_event("One"), HANG))
    with ThreadPoolExecutor(5) as pool:
        assert all(pool.map(lambda text: post_message(http_client, text, text).is_success, "abcde"))
    wait_until(
        lambda: provider.requests and {*"abcde"} <= {*"".join(get_message_texts(provider.requests[-1]))}
    )
    http_client.post("/stop")
    [turn] = SQLiteStore(database_path).turns(*http_client.cookies.values())
    assert sorted(message.text for message in turn.messages if message.role == "user") == [*"abcde"]


def test_conversations_are_isolated(page, http_client, provider, proxy):
    start_answer(page, provider, Reply(*encode_response("Two")))
    post_message(http_client, "someone else")
    wait_until(lambda: len(provider.requests) == 2)
    assert get_message_texts(provider.requests[1]) == ["someone else"]
    [run_path] = [path for _, path, _ in proxy.requests if path.startswith("/runs/")]
    assert http_client.get(run_path).status_code == 404
    http_client.post("/stop")
    assert not provider.requests[0].client_disconnected.is_set()


def test_markdown_is_rendered_while_it_streams_and_code_can_be_copied(page, provider):
    resume, code = threading.Event(), "if a < b:\n    print('&amp;')\n"
    text = f"# Title\n\n1. **one**\n\n2. [two](/two)\n\n| a | b |\n|--:|---|\n| 1 | 2 |\n\n```python\n{code}"
    provider.reply(Reply(*map(encode_event, text), resume, *encode_response("```\n")))
    send_message(page, "**Hi**")
    expect(page.locator("pre code")).to_have_text(code)
    expect(page.locator(".text :is(h1, strong, a, td)")).to_have_text(["Title", "one", "two", "1", "2"])
    expect(page.locator("td").first).to_have_css("text-align", "right")
    resume.set()
    expect_completed(page)
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code


def test_html_script_links_and_images_are_not_rendered(page, provider, proxy):
    markup = '<img src=x onerror="alert(1)"><script>alert(2)</script> [a](javascript:alert(3)) ![b](/b.png)'
    provider.reply(Reply(*encode_response(markup)))
    for _ in range(2):  # The second question moves the first turn from the run's log to the history.
        send_message(page, markup)
        expect_completed(page)
    expect_messages(page, *[markup, markup.replace("![b](/b.png)", "!b")] * 2)
    expect(page.locator(".user .text *, .text :is(img, script, [href^=javascript])")).to_have_count(0)
    assert [path for _, path, _ in proxy.requests if path in ("/x", "/b.png")] == []


def test_a_refusal_is_shown(page, provider):
    provider.reply(Reply(encode_event({"refusal": "No."}), *encode_response()))
    send_message(page, "a")
    expect_messages(page, "a", "No.")


@pytest.mark.parametrize(
    ("failure", "partial_text"),
    [
        (build_json_reply({"error": {"message": "Secret"}}, status=401), ""),
        (Reply(encode_event("One"), TRUNCATE), "One"),
    ],
)
def test_a_failed_answer_is_marked_and_can_be_retried(page, provider, failure, partial_text):
    provider.reply(failure, Reply(*encode_response("Two")))
    send_message(page, "a")
    expect(page.get_by_role("alert")).to_have_text("The model failed to answer.")
    expect_messages(page, "a", partial_text)
    page.get_by_role("button", name="Retry").click()
    expect_messages(page, "a", "Two")
    assert get_message_texts(provider.requests[1]) == ["a"]


def test_failed_answers_stay_in_the_conversation(page, provider):
    provider.reply(
        build_json_reply({}, status=401), Reply(encode_event("One"), TRUNCATE), Reply(*encode_response("Two"))
    )
    send_message(page, "a")
    expect(page.get_by_role("alert")).to_be_visible()
    send_message(page, "b")
    expect_messages(page, "a", "", "b", "One")
    expect(page.get_by_role("alert")).to_be_visible()
    send_message(page, "c")
    for _ in range(2):
        expect_messages(page, "a", "", "b", "One", "c", "Two")
        expect(page.locator(".usage")).to_have_text(["incomplete", "incomplete", "5 tokens in · 1 out"])
        page.reload()


def test_an_oversized_message_is_rejected_and_the_input_is_restored(page, provider):
    send_message(page, "word " * 20_001)
    expect(page.get_by_role("status")).to_have_text("A message can have at most 100,000 bytes.")
    assert (len(page.get_by_label("Message").input_value()), provider.requests) == (100_005, [])


def test_the_app_is_keyboard_accessible(page, provider):
    provider.reply(Reply(*encode_response("One")))
    expect(page.get_by_label("Message")).to_be_focused()
    for key in "Enter", "a", "Shift+Enter", "b", "Tab", "Space":
        page.keyboard.press(key)
    expect_messages(page, "a b", "One")
    assert get_message_texts(provider.requests[0]) == ["a\nb"]


def test_a_narrow_viewport_autoscrolls_without_horizontal_overflow(page, provider):
    provider.reply(Reply(*encode_response("x" * 500, "\nline" * 100)))
    page.set_viewport_size({"width": 320, "height": 480})
    send_message(page, "y" * 200)
    expect(page.locator(".usage")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.locator("html, main").evaluate_all("nodes => nodes.map(node => node.scrollWidth)") == [
        320,
        320,
    ]


def test_colors_match_the_system_color_scheme(page):
    for scheme, color in ("dark", "rgb(21, 24, 26)"), ("light", "rgb(250, 250, 248)"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", color)


def test_cross_origin_and_invalid_requests_are_rejected(http_client, provider, app):
    rebinding_url = app.url.replace("127.0.0.1", "other.test")
    for headers, status in [
        ({"origin": provider.url}, 403),
        ({"origin": "null"}, 403),
        ({"origin": rebinding_url, "host": rebinding_url.removeprefix("http://")}, 400),
    ]:
        assert post_message(http_client, "Hi", **headers).status_code == status
    assert post_message(http_client, " \n").status_code == 400
    assert "frame-ancestors 'none'" in http_client.get("/").headers["content-security-policy"]
    del http_client.headers["origin"]
    assert post_message(http_client, "Hi").status_code == 403
    assert provider.requests == []


@pytest.mark.timeout(600)
def test_the_documented_command_explains_the_wait_for_the_local_model(browser, tmp_path):
    model_name = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
    with ExampleServer("chat_app/app.py", REACTIVE_CHAT_MODEL=model_name, XDG_DATA_HOME=str(tmp_path)) as app:
        page = browser.new_page()
        page.goto(app.url)
        send_message(page, "What is the capital of France?")
        expect(page.get_by_text("Loading the model")).to_be_visible()
        expect(page.locator(".assistant .text")).to_contain_text("Paris", timeout=500_000)
        expect(page.get_by_text("Loading the model")).to_be_hidden()
        page.keyboard.press("Escape")
        expect(page.locator(".usage")).to_have_text(re.compile(r"^\d+ tokens in · \d+ out"))
    assert (tmp_path / "reactive_chat" / "chat_app.db").exists()
