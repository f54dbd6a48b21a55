"""A front end's request, and how it is applied to a `RequestSpec`. The client's history is never trusted."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from reactive_chat.advisors._memory.advisor import Memory
from reactive_chat.advisors._memory.turn import CLIENT_HISTORY_KEY, TURN_ID_KEY
from reactive_chat.client.spec import RequestSpec
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage, UserMessage
from reactive_chat.domain.options import ToolSpec
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.tool_rounds import is_approval_call, split_binding
from reactive_chat.runs import RunManager
from reactive_chat.stores.history.records import decode_turn, decode_turn_id, validate_conversation_id
from reactive_chat.tools.approval import DENIAL
from reactive_chat.web.body import build_request_error
from reactive_chat.web.conversation import (
    build_run_metadata,
    build_turn_id,
    create_turn_remover,
    get_message_id,
    get_pending_calls,
    read_records,
)

_UNVERIFIED_RESULT = "The result of this call is no longer available."


class ApprovalDecision(msgspec.Struct, frozen=True):
    """A client's answer to an approval request.

    Attributes:
        approval_id: The id of the approval request, or of the interrupt.
        approved: Whether the call may run.
        reason: The user's reason for a denial, if given.
    """

    approval_id: str
    approved: bool
    reason: str | None = None

    def matches(self, call: ToolCall) -> bool:
        """Return whether this answers `call`, an item of `pending_calls` that the server has kept."""
        return is_approval_call(call) and self.approval_id == get_approval_id(call)


class FrontEndRequest(msgspec.Struct, frozen=True):
    """A parsed request body. Its fields are the client's claims, which `apply` and `start` verify.

    Attributes:
        chat_id: The id of the chat or thread, or "" if the body has none.
        message_id: The id of the last message.
        trigger: "regenerate" or "edit" if the last message replaces a turn, and otherwise "submit".
        messages: The client's history, without reasoning and without calls that have no result.
        decisions: The answers to approval requests.
        data: The whole body, for fields of your own.
        run_id: The `runId` of AG-UI, or "".
        tools: The tools that an AG-UI client declares.
    """

    chat_id: str
    message_id: str
    trigger: Literal["submit", "regenerate", "edit"]
    messages: tuple[Message, ...]
    decisions: tuple[ApprovalDecision, ...]
    data: Mapping[str, Any]
    _questions: Mapping[str, UserMessage]
    """The user messages after the last answer, by id."""
    run_id: str = ""
    tools: tuple[ToolSpec, ...] = ()

    def apply[T](self, spec: RequestSpec[T], *, client_tools: bool = False) -> RequestSpec[T]:
        """Return `spec` with this request's messages and decisions. With `memory()`, this reads its store.

        Args:
            spec: A request that has its tools, its advisors and, for `memory()`, its `conversation_id`.
            client_tools: Whether to declare `tools` to the model, which then reads the client's descriptions.

        Raises:
            HTTPException: 400 if the request is incomplete or cannot be verified, and 409 if it is outdated.
        """
        return self._prepare(spec, client_tools)[0]

    async def aapply[T](self, spec: RequestSpec[T], *, client_tools: bool = False) -> RequestSpec[T]:
        """The async form of `apply(spec, client_tools=)`."""
        return await asyncio.to_thread(self.apply, spec, client_tools=client_tools)

    def start(self, runs: RunManager, spec: RequestSpec[Any], *, client_tools: bool = False) -> str:
        """Call `apply(spec, client_tools=)`, start the stream in `runs`, and return the run's id.

        The run's key is the `conversation_id`. A resent question returns the id of its run.

        Raises:
            HTTPException: As for `apply`.
            RunConflictError: The conversation has a running run.
        """
        flux, options = self._prepare_run(spec, client_tools)
        return runs.start(flux, **options)

    async def astart(self, runs: RunManager, spec: RequestSpec[Any], *, client_tools: bool = False) -> str:
        """The async form of `start(runs, spec, client_tools=)`."""
        flux, options = await asyncio.to_thread(self._prepare_run, spec, client_tools)
        return await runs.astart(flux, **options)

    def _prepare_run(self, spec: RequestSpec[Any], client_tools: bool) -> tuple[Any, dict[str, Any]]:
        applied, metadata = self._prepare(spec, client_tools)
        question_id = self.message_id if self._questions and self.trigger == "submit" else None
        options = {"key": self._get_conversation(spec), "idempotency_key": self.run_id or question_id}
        return applied.stream().chat_response(), options | {"metadata": metadata}

    def _get_conversation(self, spec: RequestSpec[Any]) -> str:
        conversation_id = spec._context.get("conversation_id")
        if conversation_id == self.chat_id and not self.chat_id.strip():
            raise build_request_error("threadId" if self.run_id else "id", "expected a non-blank chat id")
        return validate_conversation_id(conversation_id)

    def _prepare[T](self, spec: RequestSpec[T], client_tools: bool) -> tuple[RequestSpec[T], Any]:
        """Return the request, and the metadata of its run."""
        client_names = {tool.name for tool in spec._options.tools or ()}
        for index, tool in enumerate(self.tools if client_tools else ()):
            if tool.name in client_names or any(tool.name == own.spec.name for own in spec._toolbox.tools):
                raise build_request_error(f"tools[{index}].name", f"{tool.name!r} is already declared")
            spec = spec.tools(tool)
            client_names.add(tool.name)
        memory = next((advisor for advisor in spec._advisors if isinstance(advisor, Memory)), None)
        if memory is None:
            return spec.messages(self._verify_history(client_names)).context({CLIENT_HISTORY_KEY: True}), None
        conversation = self._get_conversation(spec)
        question_ids = list(self._questions)
        # Any stored turn may have a question's id, but only the last one has pending calls.
        records = read_records(memory.store, conversation, None if question_ids else 1)
        stored_ids = {get_message_id(decode_turn_id(record)) for record in records}
        turns = list(map(decode_turn, records[-1:]))
        pending = get_pending_calls(turns)
        results = self._find_results(pending, client_names)
        if self.decisions or results or not question_ids:
            spec = self._apply_decisions(spec, pending, results)
            added: list[Message] = [
                *results,
                *(self._questions[id] for id in question_ids if id not in stored_ids),
            ]
            return spec.messages(*added), build_run_metadata(turns[-1].id, added, continues_turn=True)

        *earlier_ids, question_id = question_ids
        unstored_ids = list(takewhile(lambda id: id not in stored_ids, reversed(earlier_ids)))
        question = _join_questions([self._questions[id] for id in (*reversed(unstored_ids), question_id)])
        if question_id in stored_ids:
            if self.trigger == "submit" and question_id != get_message_id(turns[-1].id):
                raise build_request_error("messages", "the conversation has newer messages", 409)
            # The turn is removed on subscription, so that a start that is refused changes nothing.
            advisors = list(spec._advisors)
            advisors.insert(
                advisors.index(memory), create_turn_remover(memory.store, conversation, question_id)
            )
            spec = replace(spec, _advisors=tuple(advisors))
        turn_id = build_turn_id(conversation, question_id)
        spec = spec.messages(question).context({TURN_ID_KEY: turn_id})
        return spec, build_run_metadata(turn_id, [question], continues_turn=False)

    def _verify_history(self, client_names: set[str]) -> list[Message]:
        """Without memory, nothing shows what a server tool returned, or that an approval is used once."""
        if self.decisions:
            raise self._build_decision_error(
                "this server stores no conversation, so it cannot verify an approval"
            )
        if not self.messages or self.messages[-1].role == "assistant":
            raise build_request_error("messages", "expected a user message or a tool result at the end")
        return [
            ToolMessage(_UNVERIFIED_RESULT, message.tool_call_id, message.name)
            if isinstance(message, ToolMessage) and message.name not in client_names
            else message
            for message in self.messages
        ]

    def _find_results(self, pending: Sequence[ToolCall], client_names: set[str]) -> list[ToolMessage]:
        """The results of the pending calls of client tools. A new question can also leave them unanswered."""
        last_round = takewhile(lambda message: message.role != "assistant", reversed(self.messages))
        sent = {message.tool_call_id: message for message in last_round if isinstance(message, ToolMessage)}
        calls = [call for call in pending if call.name in client_names and call.id in sent]
        if self._questions and not self.decisions and (len(calls) < len(pending) or self.trigger != "submit"):
            return []
        return [replace(sent[call.id], name=call.name) for call in calls]

    def _apply_decisions[T](
        self, spec: RequestSpec[T], calls: Sequence[ToolCall], results: Sequence[ToolMessage]
    ) -> RequestSpec[T]:
        """Only stored calls are approved, so the client's copy of the arguments has no effect."""
        pending = {get_approval_id(call): call for call in calls}
        decisions = {decision.approval_id: decision for decision in self.decisions}
        if not pending or not all(id in pending and is_approval_call(pending[id]) for id in decisions):
            raise self._build_decision_error("no such call is pending", 409)
        answered_ids = {result.tool_call_id for result in results}
        for approval_id, call in pending.items():
            if (decision := decisions.get(approval_id)) and decision.approved:
                spec = spec.approve(call)
            elif decision:
                spec = spec.deny(call, reason=f"{DENIAL} {decision.reason or ''}".strip())
            elif call.id not in answered_ids:
                raise self._build_decision_error(f"the pending call {call.id!r} has no decision or result")
        return spec

    def _build_decision_error(self, problem: str, status: int = 400) -> Exception:
        return build_request_error("resume" if self.run_id else "messages[-1].parts", problem, status)


def get_approval_id(call: ToolCall) -> str:
    """It includes the id of the model request, since providers reuse call ids."""
    return f"{split_binding(call)[0]}:{call.id}"


def pair_calls(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Remove the calls without a result and the results without a call, which providers reject."""
    paired: list[Message] = []
    results: dict[str, ToolMessage] = {}
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            results.setdefault(message.tool_call_id, message)
            continue
        if isinstance(message, AssistantMessage):
            calls = {call.id: call for call in message.tool_calls if call.id in results}
            paired += [replace(results[call.id], name=call.name) for call in reversed(calls.values())]
            text, results = message.text, {}
            message = AssistantMessage([*filter(None, [text]), *calls.values()] if calls else text)
        if message.content:
            paired.append(message)
    return tuple(reversed(paired))


def _join_questions(questions: Sequence[UserMessage]) -> UserMessage:
    if len(questions := [question for question in questions if question.content]) == 1:
        return questions[0]
    text = "\n\n".join(question.text for question in questions)
    return UserMessage([text, *(media for question in questions for media in question.media)])
