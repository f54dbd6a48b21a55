"""A tool that has finished never runs again."""

import asyncio
import signal
import subprocess
import sys
import threading

import pytest
import reactivex
from reactivex import operators as ops

from reactive_chat import ChatClient, ChatModel, ServerError, StoreError, ToolError, batch, tool
from reactive_chat import operators as chat
from reactive_chat.testing import FakeChatModel
from tests.batches.support import Agent, create_echo_model, run_row
from tests.support.server import wait_until


@pytest.fixture
def emails():
    return []


@pytest.fixture
def send_email(emails):
    def send_email() -> str:
        emails.append(1)
        return f"sent {len(emails)}"

    return send_email


def test_failed_row_continues_after_its_last_tool(path, send_email, emails):
    agent = Agent(send_email)
    agent.failure_count = 1
    failed, finished, resumed = (run_row(agent.stream, path) for _ in range(3))
    assert isinstance(failed.error, ServerError)
    assert (finished.value.text, finished.resumed, resumed.resumed) == ("sent 1", False, True)
    assert (resumed.value.messages, resumed.usage) == (finished.value.messages, finished.usage)
    assert (len(emails), len(agent.model.prompts)) == (1, 3)


def test_rejected_answer_is_requested_again_without_its_tool(path, send_email, emails):
    def reject_first_answer(response):
        if len(agent.model.prompts) == 2:
            raise ValueError("rejected")
        return response.text

    agent = Agent(send_email)
    rows = [
        run_row(lambda i: agent.stream(i).pipe(chat.aggregate()).map(reject_first_answer), path) for _ in "12"
    ]
    assert ([row.value for row in rows], len(emails)) == ([None, "sent 1"], 1)


def test_tool_that_failed_is_not_repeated(path, emails):
    def send_email() -> str:
        emails.append(1)
        raise ToolError("Mailbox full")

    agent = Agent(send_email)
    agent.failure_count = 1
    run_row(agent.stream, path)
    assert (run_row(agent.stream, path).value.text, len(emails)) == ("Mailbox full", 1)


def chain_with_flat_map(first, agent):
    return first.pipe(chat.aggregate()).flat_map(lambda response: agent.stream(response.text))


def chain_with_await(first, agent):
    async def ask(response):
        return await agent.stream(response.text).pipe(chat.aggregate())

    return first.pipe(chat.aggregate(), chat.map_async(ask))


def chain_with_blocking_call(first, agent):
    return first.pipe(chat.aggregate()).map(lambda r: agent.client.prompt(r.text).call().chat_response())


def chain_with_custom_model(first, agent):
    class AgentModel(ChatModel):
        def stream(self, prompt, **options):
            return agent.stream(prompt.messages[-1].text)

    client = ChatClient(AgentModel())
    return first.pipe(chat.aggregate()).flat_map(lambda r: client.prompt(r.text).stream().chat_response())


@pytest.mark.parametrize(
    "build_chain", [chain_with_flat_map, chain_with_await, chain_with_blocking_call, chain_with_custom_model]
)
def test_tool_in_a_later_step_of_a_chain_runs_once(path, send_email, emails, build_chain):
    model, agent = FakeChatModel("first answer", "another answer"), Agent(send_email)
    agent.failure_count = 1
    rows = [run_row(lambda item: build_chain(model.stream(item), agent), path) for _ in range(3)]
    assert [row.value and row.value.text for row in rows] == [None, "sent 1", "sent 1"]
    assert (len(emails), len(model.prompts), rows[2].resumed) == (1, 1, True)


def test_retry_inside_a_row_repeats_no_tool_and_resumes(path, send_email, emails):
    agent = Agent(send_email)
    agent.failure_count = 1
    rows = [run_row(lambda item: agent.stream(item).pipe(chat.aggregate(), ops.retry(2)), path) for _ in "12"]
    assert [(row.value.text, row.resumed) for row in rows] == [("sent 1", False), ("sent 1", True)]
    assert (len(emails), len(agent.model.prompts)) == (1, 3)


def test_equal_requests_in_one_row_each_run_their_tools(path, send_email, emails):
    def sample_twice(item):
        return agent.stream(item).pipe(chat.aggregate(), ops.repeat(2)).map(lambda r: r.text).to_list()

    agent = Agent(send_email)
    assert [run_row(sample_twice, path).value for _ in range(2)] == [["sent 1", "sent 2"]] * 2


def test_hook_that_fails_after_the_tool_does_not_repeat_it(path, send_email, emails):
    async def rewrite_result(call, proceed):
        hook_calls.append(result := await proceed())
        if len(hook_calls) == 1:
            raise OSError("audit log")
        return type(result)("hidden", call.id)

    hook_calls = []
    agent = Agent(send_email, advisors=[lambda request, next: next(request.with_tool_hook(rewrite_result))])
    rows = [run_row(agent.stream, path) for _ in range(3)]
    assert [row.value and row.value.text for row in rows] == [None, "hidden", "hidden"]
    assert (len(emails), len(hook_calls)) == (1, 2) and "sent 1" not in path.read_text()


def test_nested_tool_of_an_unfinished_tool_runs_once(path, send_email, emails):
    async def delegate() -> str:
        text = (await inner.client.prompt("Send it").acall()).content()
        if not interrupted.is_set():
            interrupted.set()
            await asyncio.Event().wait()
        return text

    inner, outer, interrupted = Agent(send_email), Agent(delegate), threading.Event()
    subscription = batch(["a"], outer.stream, checkpoint=path).subscribe()
    assert interrupted.wait(30)
    subscription.dispose()
    assert (resume_when_unlocked(outer.stream, path).value.text, len(emails)) == ("sent 1", 1)


def resume_when_unlocked(fn, path):
    def try_resume():
        try:
            rows.append(run_row(fn, path))
        except StoreError:
            return False
        return True

    rows = []
    wait_until(try_resume, 30)
    return rows[0]


@pytest.mark.parametrize("must_finish", [False, True])
def test_blocking_tool_that_finishes_after_disposal_is_stored(path, emails, must_finish):
    def send_email() -> str:
        emails.append(1)
        assert may_finish.wait(30)
        return "sent late"

    agent, may_finish = Agent(tool(send_email, must_finish=must_finish)), threading.Event()
    subscription = batch(["a"], agent.stream, checkpoint=path).subscribe()
    wait_until(lambda: emails, 30)
    subscription.dispose()
    if must_finish:
        with pytest.raises(StoreError, match="in use"):
            run_row(agent.stream, path)
    may_finish.set()
    wait_until(lambda: "sent late" in path.read_text(), 30)
    assert (resume_when_unlocked(agent.stream, path).value.text, len(emails)) == ("sent late", 1)


KILLED_PROGRAM = """
import sys, time
from tests.batches.support import Agent, run_row

def debit() -> str:
    print("debit", flush=True)
    return "debited"

def credit() -> str:
    time.sleep(float(sys.argv[2]))
    print("credit", flush=True)
    return "credited"

print(run_row(Agent(debit, credit).stream, sys.argv[1]).value.text)
"""


def test_killed_process_releases_the_lock_and_keeps_a_finished_parallel_call(path):
    command = [sys.executable, "-c", KILLED_PROGRAM, path]
    with subprocess.Popen([*command, "600"], stdout=subprocess.DEVNULL) as child:
        try:
            wait_until(lambda: path.exists() and "debited" in path.read_text(), 60)
            (link := path.with_name("link")).symlink_to(path)
            content = path.read_bytes()
            with pytest.raises(StoreError, match="in use by another batch"):
                run_row(create_echo_model().stream, link)
            assert path.read_bytes() == content
        finally:
            child.kill()
    assert subprocess.check_output([*command, "0"], text=True) == "credit\ndebited credited\n"


def test_blocking_call_in_fn_is_stored(path):
    model = create_echo_model()
    rows = [run_row(lambda item: reactivex.just(model.call(item).text), path) for _ in range(2)]
    assert ([row.value for row in rows], len(model.prompts)) == (["a!", "a!"], 1)


def test_request_of_the_batch_consumer_is_not_stored(path):
    model = create_echo_model()
    batch(["a", "b"], model.stream, checkpoint=path).map(lambda _: model.call("unrelated")).run()
    assert "unrelated" not in path.read_text()


@pytest.mark.parametrize(
    ("build_stream", "expected"),
    [
        (lambda agent: agent.stream("a").pipe(chat.stop_at(" 1"), chat.extract_text()), "sent"),
        (lambda agent: agent.stream("a").share().pipe(chat.extract_text()), "sent 1"),
        (lambda agent: agent.stream("a").pipe(chat.extract_text()).take(1), "sent"),
    ],
    ids=["stop_at", "share", "take"],
)
def test_stopped_or_shared_tool_loop_resumes(path, send_email, emails, build_stream, expected):
    agent = Agent(send_email)
    rows = [run_row(lambda _: build_stream(agent), path) for _ in range(2)]
    assert [(row.value, row.resumed) for row in rows] == [(expected, False), (expected, True)]
    assert (run_row(agent.stream, path).value.text, len(emails)) == ("sent 1", 1)


def test_row_resumes_after_sigint_without_its_finished_tool(path, send_email, emails):
    def send_sigint(chunk):
        if chunk.tool_results:
            signal.raise_signal(signal.SIGINT)

    agent = Agent(send_email)
    with pytest.raises(KeyboardInterrupt):
        run_row(lambda item: agent.stream(item).do_action(send_sigint), path)
    assert (run_row(agent.stream, path).value.text, len(emails)) == ("sent 1", 1)
