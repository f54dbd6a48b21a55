"""A decision is bound to one call. It may edit the arguments, and may come with a user message."""

import json
from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from reactive_chat import (
    ChatClient,
    ChatResponse,
    ConfigurationError,
    ServerError,
    ToolCall,
    chat_model,
    tool,
)
from reactive_chat.advisors import memory
from reactive_chat.operators import aggregate, redact
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import encode_response
from tests.support.server import Reply

CARD = "4111-1111"


def create_call(amount, **arguments):
    return ToolCall("call_0", name="send_payment", arguments=json.dumps({"amount": amount, **arguments}))


class PaymentChat:
    """The model requests the amount that the user names, always with the same call id."""

    def __init__(self, store=None, needs_approval=True, advisors=(), **window_options):
        def send_payment(amount: int, card: str = "") -> str:
            self.payments.append((amount, card) if card else amount)
            return f"paid {amount}"

        def create_reply(prompt):
            last = prompt.messages[-1]
            is_order = last.role == "user" and last.text.startswith("{")
            return create_call(**json.loads(last.text)) if is_order else "Done."

        self.payments, self.model, self.store = [], FakeChatModel(create_reply), store
        advisors = [*([memory(store, **window_options)] if store else []), *advisors]
        tools = [tool(send_payment, needs_approval=needs_approval)]
        self.request = ChatClient(self.model, tools=tools, advisors=advisors).prompt()
        self.request = self.request.context(conversation_id="a", limit=100)

    def order_payment(self, amount, **arguments):
        return self.request.user(json.dumps({"amount": amount, **arguments})).call().chat_response()


COPIES = {
    "same object": lambda call: call,
    "JSON": lambda call: ToolCall.from_json(call.to_json()),
    "rebuilt": lambda call: ToolCall(call.id, name=call.name, arguments=call.arguments),
    "id": lambda call: call.id,
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("later_amount", [5, 5000])
@pytest.mark.parametrize("decide", ["approve", "deny"])
def test_stale_decision_changes_nothing(store, copy, later_amount, decide):
    chat = PaymentChat(store, max_messages=3)
    first = copy(chat.order_payment(5).pending_calls[0])
    chat.request.approve(first).call()
    for _ in range(2):  # The first call is now outside the window.
        chat.request.user("Hello").call()
    (second,) = chat.order_payment(later_amount).pending_calls
    with pytest.raises(ConfigurationError, match=r"stale|ambiguous"):
        getattr(chat.request, decide)(first).call()
    assert chat.payments == [5] and store.pending_calls("a") == (second,)
    chat.request.approve(*store.pending_calls("a")).call()
    assert chat.payments == [5, later_amount] and store.pending_calls("a") == ()


def test_rebuilt_call_with_a_reused_id_is_accepted_if_its_arguments_identify_it():
    chat = PaymentChat(InProcessStore())
    chat.order_payment(5)
    chat.order_payment(7)
    chat.request.approve(ToolCall("call_0", name="send_payment", arguments='{ "amount":7 }')).call()
    assert chat.payments == [7]


@pytest.mark.parametrize("history_as_dicts", [False, True])
def test_stale_approval_without_memory_runs_nothing(history_as_dicts):
    chat = PaymentChat()
    first, second = chat.order_payment(5), chat.order_payment(5000)
    function = {"name": "send_payment", "arguments": create_call(5000).arguments}
    as_dict = {"role": "assistant", "tool_calls": [{"id": "call_0", "function": function}]}
    request = chat.request.user("Pay").messages([as_dict] if history_as_dicts else second.messages)
    with pytest.raises(ConfigurationError, match="stale"):
        request.approve(*first.pending_calls).call()
    request.approve(*ChatResponse.from_json(second.to_json()).pending_calls).call()
    assert chat.payments == [5000]


@pytest.mark.parametrize("delete", ["drop_last_turn", "clear"])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_decision_on_a_deleted_call_is_stale(store, delete, copy):
    chat = PaymentChat(store)
    first = copy(chat.order_payment(5).pending_calls[0])
    getattr(store, delete)("a")
    chat.order_payment(5000)
    with pytest.raises(ConfigurationError, match=r"stale|ambiguous"):
        chat.request.approve(first).call()
    assert chat.payments == []


def test_decision_on_another_tool_is_stale():
    chat = PaymentChat(InProcessStore())
    chat.order_payment(5)
    with pytest.raises(ConfigurationError, match="stale"):
        chat.request.approve(replace(create_call(5), name="look_up")).call()
    assert chat.payments == []


EDITS = {
    "mapping": lambda request, call: request.approve(call, arguments={"amount": 3}),
    "text": lambda request, call: request.approve(call.id, arguments='{"amount":3}'),
    "changed call": lambda request, call: request.approve(replace(call, arguments='{"amount":3}')),
    "rebuilt call": lambda request, call: request.approve(create_call(3)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited_arguments_run_and_are_in_the_history(store, edit):
    chat = PaymentChat(store)
    edit(chat.request, *chat.order_payment(5000).pending_calls).call()
    assert chat.payments == [3]
    for messages in store.messages("a"), chat.model.prompts[-1].messages:
        assert json.loads(messages[1].tool_calls[0].arguments) == {"amount": 3}


def test_edited_arguments_may_contain_an_instance_of_a_str_subclass():
    chat, card = PaymentChat(InProcessStore()), type("Label", (str,), {})(CARD)
    chat.request.approve(*chat.order_payment(5).pending_calls, arguments={"amount": 3, "card": card}).call()
    assert chat.payments == [(3, CARD)]


def test_approved_call_runs_once_if_an_inner_advisor_retries(store):
    def fail_once(chunk):
        if chunk.text and not failures:
            failures.append(ServerError("It broke"))
            raise failures[0]

    failures = []
    chat = PaymentChat(store, advisors=[lambda request, next: next(request).do_action(fail_once).retry(2)])
    chat.request.approve(*chat.order_payment(5).pending_calls).stream().content().run()
    assert chat.payments == [5] and len(failures) == 1
    assert [message.text for message in store.messages("a")[2:]] == ["paid 5", "Done."]


def test_invalid_edit_is_an_error_and_leaves_the_call_pending(store):
    chat = PaymentChat(store)
    (call,) = chat.order_payment(5).pending_calls
    with pytest.raises(ConfigurationError, match="'amount' must be an integer"):
        chat.request.approve(call, arguments={"amount": "many"}).call()
    assert chat.payments == [] and store.pending_calls("a") == (call,)


@pytest.mark.parametrize(
    ("calls", "arguments", "expected"),
    [
        (("a", "b"), {}, "one call"),
        (("a",), [1], "mapping"),
        (("a",), {"x": object()}, "JSON"),
        ((1,), None, "id"),
    ],
)
def test_invalid_decision_is_rejected(calls, arguments, expected):
    with pytest.raises(ConfigurationError, match=expected):
        PaymentChat().request.approve(*calls, arguments=arguments)


@pytest.mark.parametrize("is_stored_masked", [False, True])
@pytest.mark.parametrize("changes_call", [False, True])
def test_edit_keeps_the_original_of_an_argument_that_it_leaves_masked(is_stored_masked, changes_call):
    mask = [lambda request, next: next(request).pipe(redact(CARD))] if is_stored_masked else []
    chat = PaymentChat(InProcessStore(), advisors=mask)
    chunks = chat.request.user(json.dumps({"amount": 5, "card": CARD})).stream().chat_response()
    (call,) = chunks.pipe(redact(CARD), aggregate()).run().pending_calls
    edited = json.dumps(json.loads(call.arguments) | {"amount": 3})
    assert CARD not in edited
    call, arguments = (replace(call, arguments=edited), None) if changes_call else (call, edited)
    chat.request.approve(call, arguments=arguments).call()
    assert chat.payments == [(3, CARD)]


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ({"to": ["[REDACTED]"], "urgent": True}, [([CARD], True)]),
        ({"to": ["eve", "[REDACTED]"], "urgent": 1}, [(["eve", CARD], 1)]),
        ({"to": ["to [REDACTED]"], "urgent": 1}, []),
    ],
)
def test_mask_never_reaches_the_tool_through_an_edit(edited, expected):
    @tool(needs_approval=True)
    def send_mail(to: list[str], urgent: bool | int) -> str:
        sent.append((to, urgent))
        return "sent"

    sent, arguments = [], json.dumps({"to": [CARD, "eve"], "urgent": 1})
    model = FakeChatModel(ToolCall("1", name="send_mail", arguments=arguments), "Done.")
    advisors = [memory(), lambda request, next: next(request).pipe(redact(CARD))]
    request = ChatClient(model, tools=[send_mail], advisors=advisors).prompt().context(conversation_id="a")
    (call,) = request.user("Send it").call().chat_response().pending_calls
    with nullcontext() if expected else pytest.raises(ConfigurationError, match="contain the mask"):
        request.approve(call, arguments=edited).call()
    assert repr(sent) == repr(expected)


def test_history_that_the_application_keeps_is_sent_with_the_edit_and_in_a_valid_order(server):
    chat = PaymentChat()
    paused = chat.order_payment(5000)
    history = ["Pay", *paused.messages, "Only 3, please"]
    done = chat.request.messages(history).approve(*paused.pending_calls, arguments={"amount": 3}).call()
    model = chat_model("openai:m", base_url=server.reply(Reply(*encode_response("Hi"))).url, api_key="key")
    model.call([*history, *ChatResponse.from_json(done.chat_response().to_json()).messages, "Thanks"])
    sent = server.requests[0].json["messages"]
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "user", "assistant", "user"]
    assert sent[1]["tool_calls"][0]["function"]["arguments"] == '{"amount":3}'
    assert b"binding" not in server.requests[0].body and b"req_" not in server.requests[0].body


@pytest.mark.parametrize("decide", ["approve", "deny"])
def test_user_message_follows_the_results_of_its_decision(store, decide):
    chat = PaymentChat(store)
    getattr(chat.request.user("Thanks"), decide)(*chat.order_payment(5).pending_calls).call()
    assert chat.payments == ([5] if decide == "approve" else [])
    assert [message.role for message in store.messages("a")] == [
        "user",
        "assistant",
        "tool",
        "user",
        "assistant",
    ]
    assert list(chat.model.prompts[-1].messages) == store.messages("a")[:-1]
    assert [turn.status for turn in store.turns("a")] == ["completed"]


def exceeds_limit(arguments, context):
    return arguments["amount"] > context["limit"]


async def exceeds_limit_async(arguments, context):
    return exceeds_limit(arguments, context)


@pytest.mark.parametrize("predicate", [exceeds_limit, exceeds_limit_async])
def test_predicate_receives_the_validated_arguments_and_the_context(predicate):
    chat = PaymentChat(needs_approval=predicate)
    assert chat.order_payment(100).pending_calls == ()
    assert chat.order_payment("101").pending_calls == (create_call("101"),)
    assert "'amount' must be an integer" in chat.order_payment("many").tool_results[0].text
    assert chat.payments == [100]


def test_predicate_that_fails_requires_approval(caplog):
    chat = PaymentChat(needs_approval=lambda arguments, context: context["missing"])
    assert chat.order_payment(5).pending_calls == (create_call(5),)
    assert chat.payments == [] and "KeyError" in caplog.text
