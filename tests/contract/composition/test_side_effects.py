"""Law 2: no advisor or operator can lose the record of a tool call, or change the tool's arguments."""

import json
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
import reactivex
from reactivex import operators as ops

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ChatResponse,
    ConfigurationError,
    Generation,
    ToolCall,
    advisors,
    tool,
)
from reactive_chat import operators as chat
from reactive_chat.stores import InProcessStore, SQLiteStore
from reactive_chat.testing import FakeChatModel
from tests.contract.composition.backends import BACKENDS, MASK, SECRET, TOOL_CALL, Script
from tests.contract.composition.harness import (
    TIMEOUT,
    Run,
    Stack,
    call_with_timeout,
    parametrize_stacks,
    run_stack,
    select_consumer,
)
from tests.contract.composition.tables import COMPONENTS, ENDINGS, redact_answer

RESULT = f"Refunded order 7 with {SECRET}"
REPLACEMENT = ChatResponse([Generation(AssistantMessage("Blocked."))])


def is_blocked(response):
    return Script().end_marker in response.text


def raise_if(predicate):
    def check_chunk(chunk):
        if predicate(chunk):
            raise PermissionError("Blocked by the guard")
        return chunk

    return ops.map(check_chunk)


def create_guard(*operators):
    return lambda request, next: next(request).pipe(*operators)


def create_awaiting_guard(*operators):
    async def guard_answer(request, next):
        return reactivex.just(await next(request).pipe(chat.aggregate())).pipe(*operators)

    return guard_answer


replace_if_blocked = ops.map(lambda response: REPLACEMENT if is_blocked(response) else response)
# Each guard passes on a run that pauses for approval, and acts on the run that executes the tool.
GUARDS = {
    "buffer": create_guard(ops.to_list(), ops.flat_map(reactivex.from_iterable)),
    "aggregate": create_guard(chat.aggregate()),
    "replace": create_guard(chat.aggregate(), replace_if_blocked),
    "raise": create_guard(chat.aggregate(), raise_if(is_blocked)),
    "drop_answer": create_guard(chat.aggregate(), ops.filter(lambda response: not is_blocked(response))),
    "drop_results": create_guard(ops.filter(lambda chunk: not chunk.tool_results)),
    "raise_on_result": create_guard(raise_if(lambda chunk: chunk.tool_results)),
    "complete_on_result": create_guard(ops.take_while(lambda chunk: not chunk.tool_results)),
    "catch": create_guard(chat.aggregate(), raise_if(is_blocked), ops.catch(reactivex.just(REPLACEMENT))),
    "await": create_awaiting_guard(),
    "await_replace": create_awaiting_guard(replace_if_blocked),
    "await_raise": create_awaiting_guard(raise_if(is_blocked)),
}


def mask_with_custom_advisor(request, next):
    def mask_chunk(chunk):
        return ChatResponse.from_dict(json.loads(json.dumps(chunk.to_dict()).replace(SECRET, MASK)))

    return next(request).pipe(ops.map(mask_chunk))


MASKING_ADVISORS = {"redact": redact_answer, "custom": mask_with_custom_advisor}


def run_with_advisors(stack, resources, *inner_advisors):
    run = Run(stack, resources)
    run.advisors += inner_advisors
    with suppress(PermissionError):
        run.execute()
    return run


def assert_call_is_recorded(messages, key=SECRET):
    """Assert that `messages` has the call once, directly followed by its only result."""
    calls = [(index, call) for index, m in enumerate(messages) for call in getattr(m, "tool_calls", ())]
    results = [
        (index, m.tool_call_id, m.text, m.is_error) for index, m in enumerate(messages) if m.role == "tool"
    ]
    assert [(call.id, json.loads(call.arguments)) for _, call in calls] == [
        ("call_1", {"order": 7, "key": key})
    ]
    assert results == [(calls[0][0] + 1, "call_1", RESULT.replace(SECRET, key), False)]


@pytest.mark.parametrize("guard", GUARDS)
@parametrize_stacks(
    Stack((), ("memory", feature), consumer)
    for feature, consumer in product(["tools", "approval"], ["for", "async_subscribe", "call", "acall"])
)
def test_guard_cannot_remove_an_executed_call(stack, guard, resources):
    run = run_with_advisors(stack, resources, GUARDS[guard])
    assert run.executions == [(7, SECRET)]
    assert_call_is_recorded(run.get_history())

    model = FakeChatModel("Anything else?")
    request = ChatClient(model, advisors=[advisors.memory(run.store)]).prompt("Thanks")
    call_with_timeout(request.context(conversation_id="first").call)
    assert_call_is_recorded(model.prompts[0].messages)


@pytest.mark.parametrize("guard", ["await_replace", "raise"])
@parametrize_stacks(select_consumer(Stack((name,), ("memory", "tools"))) for name in COMPONENTS)
def test_guard_cannot_remove_an_executed_call_through_a_component(stack, guard, resources):
    run = run_with_advisors(stack, resources, GUARDS[guard])
    assert run.executions == [(7, SECRET)]
    assert_call_is_recorded(run.get_history())


def test_guard_that_drops_every_tool_chunk_cannot_remove_an_executed_call(resources):
    guard = create_guard(ops.filter(lambda chunk: chunk.text))
    run = run_with_advisors(Stack((), ("memory", "tools")), resources, guard)
    assert_call_is_recorded(run.get_history())
    assert run.get_history()[-1].text == "".join(run.items)


@pytest.mark.parametrize("guard", ["replace", "catch", "await_replace"])
def test_replacement_is_stored_instead_of_the_blocked_answer(guard, resources):
    run = run_with_advisors(Stack((), ("memory", "tools")), resources, GUARDS[guard])
    assert run.items == ["Blocked."]
    assert [message.text for message in run.get_history() if message.role == "assistant"] == ["", "Blocked."]


@parametrize_stacks(
    select_consumer(Stack((), ("memory", "redact_advisor", feature), ending=ending, backend=backend), index)
    for index, (feature, ending, backend) in enumerate(product(["tools", "approval"], ENDINGS, BACKENDS))
    if ending != "take"
)
def test_redact_inside_memory_masks_the_stored_call_and_result(stack, resources):
    run = run_stack(stack, resources)
    assert run.executions == [(7, SECRET)]
    assert_call_is_recorded(run.get_history(), MASK)
    assert SECRET not in repr(run.get_history())


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("is_guard_outermost", [True, False])
def test_call_that_a_guard_removed_is_stored_masked(guard, is_guard_outermost, resources):
    chain = [GUARDS[guard], redact_answer] if is_guard_outermost else [redact_answer, GUARDS[guard]]
    run = run_with_advisors(Stack((), ("memory", "tools")), resources, *chain)
    assert run.executions == [(7, SECRET)]
    assert_call_is_recorded(run.get_history(), MASK)


@pytest.mark.parametrize("mask", MASKING_ADVISORS)
@parametrize_stacks(
    select_consumer(Stack(components, features))
    for components in [(), *((name,) for name in COMPONENTS)]
    for features in [("approval",), ("approval", "memory")]
)
def test_approved_tool_runs_with_the_original_arguments(stack, mask, resources):
    run = run_with_advisors(stack, resources, MASKING_ADVISORS[mask])
    assert [json.loads(call.arguments)["key"] for call in run.paused_response.pending_calls] == [MASK]
    assert run.executions == [(7, SECRET)]


def create_request(executions, chain, *replies):
    @tool(needs_approval=True)
    def refund_order(order: int, key: str) -> str:
        executions.append((order, key))
        return "Refunded"

    client = ChatClient(FakeChatModel(*replies), advisors=chain, tools=[refund_order])
    return client.prompt().context(conversation_id="first")


def test_approval_of_a_response_that_the_subscriber_masked_uses_the_original_arguments():
    executions = []
    request = create_request(executions, [], TOOL_CALL, "Done").user("Refund")
    paused = call_with_timeout(
        request.stream().chat_response().pipe(chat.redact(SECRET), chat.aggregate()).run
    )
    assert SECRET not in repr(paused)
    call_with_timeout(request.messages(paused.messages).approve(*paused.pending_calls).call)
    assert executions == [(7, SECRET)]


def test_conversations_with_the_same_call_id_and_mask_keep_their_own_arguments():
    def redact_keys(request, next):
        return next(request).pipe(chat.redact(*keys))

    executions, keys, requests = [], ["key-of-ann", "key-of-bob"], []
    chain = [advisors.memory(InProcessStore()), redact_keys]
    for key in keys:
        call = ToolCall("1", "function", "refund_order", json.dumps({"order": 7, "key": key}))
        requests.append(create_request(executions, chain, call, "Done").context(conversation_id=key))
        call_with_timeout(requests[-1].user("Refund").call)
    for request in requests:
        call_with_timeout(request.approve("1").call)
    assert executions == [(7, key) for key in keys]


def create_chain(mask, store_path):
    chain = [advisors.memory(SQLiteStore(store_path))] if store_path else []
    return [*chain, MASKING_ADVISORS[mask]] if mask in MASKING_ADVISORS else chain


def write_paused_runs(directory):
    """Run in a child process, so that the original arguments are gone when the tests approve the calls."""
    for mask, storage in product(["unmasked", *MASKING_ADVISORS], ["memory", "json"]):
        path = Path(directory, f"{mask}.{storage}")
        call = ToolCall(f"call_{mask}_{storage}", "function", TOOL_CALL.name, TOOL_CALL.arguments)
        request = create_request([], create_chain(mask, storage == "memory" and path), call)
        response = request.user("Refund").call().chat_response()
        if storage == "json":
            path.write_text(response.to_json())


@pytest.fixture(scope="module")
def paused_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paused")
    code = f"from {__name__} import write_paused_runs; write_paused_runs({str(directory)!r})"
    subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True, timeout=TIMEOUT + 60
    )
    return directory


def approve_paused_run(directory, mask, storage, executions):
    path = directory / f"{mask}.{storage}"
    request = create_request(executions, create_chain(mask, storage == "memory" and path), "Done")
    if storage == "json":
        request = request.user("Refund").messages(ChatResponse.from_json(path.read_text()).messages)
    return call_with_timeout(request.approve(f"call_{mask}_{storage}").call)


@pytest.mark.parametrize(
    ("mask", "storage"), [("redact", "memory"), ("custom", "memory"), ("redact", "json")]
)
def test_approval_of_a_masked_call_in_another_process_is_an_error(mask, storage, paused_run_directory):
    executions = []
    with pytest.raises(ConfigurationError, match="arguments"):
        approve_paused_run(paused_run_directory, mask, storage, executions)
    assert executions == []


@pytest.mark.parametrize("storage", ["memory", "json"])
def test_approval_of_an_unmasked_call_in_another_process_runs_the_tool(storage, paused_run_directory):
    executions = []
    assert approve_paused_run(paused_run_directory, "unmasked", storage, executions).content() == "Done"
    assert executions == [(7, SECRET)]
