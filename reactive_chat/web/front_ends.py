"""The public functions of the AI SDK's protocol and of AG-UI."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from reactive_chat._internal.extras import import_extra
from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.errors import build_unknown_name_error
from reactive_chat.flux import Flux
from reactive_chat.runs import RunManager
from reactive_chat.stores.history.base import History
from reactive_chat.stores.history.records import ConversationId
from reactive_chat.web.ag_ui.call_ids import CallIds
from reactive_chat.web.ai_sdk import messages as ai_sdk_messages
from reactive_chat.web.ai_sdk import parser as ai_sdk_parser
from reactive_chat.web.ai_sdk.encoder import AiSdkEncoder
from reactive_chat.web.body import MAX_SIZE, Body, decode_body
from reactive_chat.web.conversation import get_message_id, load_conversation
from reactive_chat.web.encoding import Encoder
from reactive_chat.web.message_encoder import Visibility
from reactive_chat.web.request import FrontEndRequest
from reactive_chat.web.responses import AnswerStream, import_response_class

if TYPE_CHECKING:
    from starlette.responses import Response

_AI_SDK_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}


class ResponseOptions(TypedDict, total=False):
    """As for `sse_response`, except that `reasoning` and `tool_results` are true by default."""

    reasoning: bool
    tool_results: bool
    attachments: bool
    error_message: Callable[[Exception], str | None] | None
    first_chunk_wait: float
    heartbeat: float
    headers: Mapping[str, str] | None


def parse_ai_sdk_request(
    body: Body, *, media_hosts: Collection[str] = (), max_size: int = MAX_SIZE
) -> FrontEndRequest:
    """Parse the untrusted body that `useChat` posts.

    Args:
        body: JSON bytes or text, or the decoded dict.
        media_hosts: The hosts whose https URLs a file part may have. Data URLs are always accepted.
        max_size: The maximum size of the body, in bytes.

    Raises:
        HTTPException: 400, with the invalid field in its `detail`.
    """
    return ai_sdk_parser.parse_body(decode_body(body, max_size), media_hosts)


def parse_ag_ui_request(
    body: Body, *, media_hosts: Collection[str] = (), max_size: int = MAX_SIZE
) -> FrontEndRequest:
    """Parse AG-UI's untrusted `RunAgentInput`.

    `body`, `media_hosts`, `max_size` and the errors are those of `parse_ai_sdk_request`.
    """
    request: FrontEndRequest = _import_ag_ui("parser").parse_body(decode_body(body, max_size), media_hosts)
    return request


def ai_sdk_response(
    flux: AnswerStream, *, request: FrontEndRequest | None = None, **options: Unpack[ResponseOptions]
) -> Response:
    """Create a response in the AI SDK's UI message stream protocol, for `useChat`.

    Args:
        flux: A stream of chunks, strings or `RunEvent`s.
        request: The request that is answered. With it, the message has the id that it has after a reload.
        **options: See `ResponseOptions`.

    Raises:
        ConfigurationError: `flux` is not an observable, or an option is invalid.
    """
    message_id = ai_sdk_messages.get_answer_id(request.message_id) if request and request._questions else None
    return _create_response(flux, AiSdkEncoder, (message_id,), options, _AI_SDK_HEADERS)


def ag_ui_response(
    flux: AnswerStream,
    *,
    thread_id: str | None = None,
    run_id: str | None = None,
    request: FrontEndRequest | None = None,
    **options: Unpack[ResponseOptions],
) -> Response:
    """Create a response of AG-UI events.

    Args:
        flux: A stream of chunks, strings or `RunEvent`s.
        thread_id: The thread id to report. It defaults to the request's, or a new one.
        run_id: The run id to report, with the same default.
        request: The request that is answered. Without its messages, a reset is sent as the original error.
        **options: See `ResponseOptions`.

    Raises:
        ConfigurationError: `flux` is not an observable, or an option is invalid.
    """
    thread_id = thread_id or (request and request.chat_id) or generate_id("thread")
    run_id = run_id or (request and request.run_id) or generate_id("run")
    arguments = str(thread_id), str(run_id), request and request.data["messages"]
    return _create_response(flux, _import_ag_ui("encoder").AgUiEncoder, arguments, options, {})


def load_ai_sdk_messages(
    store: History,
    conversation_id: ConversationId,
    runs: RunManager | None = None,
    *,
    reasoning: bool = True,
    tool_results: bool = True,
) -> list[dict[str, Any]]:
    """Return a stored conversation as `UIMessage`s, for `useChat({messages})`. This blocks.

    Args:
        store: The store of `memory()`.
        conversation_id: The conversation.
        runs: With it, a running turn has its question, and an answer that `ai_sdk_resume_response` replaces.
        reasoning: Whether to include the model's reasoning.
        tool_results: Whether to include the text of tool results.
    """
    turns = load_conversation(store, conversation_id, runs).turns
    return list(ai_sdk_messages.encode_turns(turns, Visibility(reasoning, tool_results)))


def load_ag_ui_messages(
    store: History,
    conversation_id: ConversationId,
    runs: RunManager | None = None,
    *,
    reasoning: bool = True,
    tool_results: bool = True,
) -> list[dict[str, Any]]:
    """Return a stored conversation as AG-UI messages. This blocks.

    `store`, `conversation_id`, `runs`, `reasoning` and `tool_results` are those of `load_ai_sdk_messages`.
    """
    turns = load_conversation(store, conversation_id, runs).turns
    messages = _import_ag_ui("messages").encode_turns(turns, Visibility(reasoning, tool_results))
    return CallIds().add_messages(messages)


def ai_sdk_resume_response(
    store: History, conversation_id: ConversationId, runs: RunManager, **options: Unpack[ResponseOptions]
) -> Response:
    """Answer `useChat`'s resume request with the last message, from its start. This blocks.

    An ended run is sent too, since it may have ended while the client was disconnected.

    Args:
        store: The store of `memory()`.
        conversation_id: The conversation, whose runs `FrontEndRequest.start` has started.
        runs: The manager of those runs.
        **options: See `ResponseOptions`.

    Returns:
        The message's stream, or a 204 if the conversation has no retained run.
    """
    conversation = load_conversation(store, conversation_id, runs)
    if not (conversation.run and conversation.turns):
        no_content: Response = import_extra("starlette.responses", "web").Response(status_code=204)
        return no_content
    turn = conversation.turns[-1]
    arguments = ai_sdk_messages.get_answer_id(get_message_id(turn.id)), turn
    flux = conversation.open_events or Flux.just()
    return _create_response(flux, AiSdkEncoder, arguments, {"first_chunk_wait": 0} | options, _AI_SDK_HEADERS)


def ag_ui_resume_response(
    store: History,
    conversation_id: ConversationId,
    runs: RunManager | None = None,
    *,
    thread_id: str | None = None,
    **options: Unpack[ResponseOptions],
) -> Response:
    """Send a snapshot of the conversation, and then its running run or its pending interrupts. This blocks.

    `store`, `runs` and `options` are those of `ai_sdk_resume_response`.
    `thread_id` defaults to `conversation_id`.
    """
    conversation = load_conversation(store, conversation_id, runs)
    arguments = thread_id or str(conversation_id), generate_id("run"), None, conversation.turns
    flux, encoder_class = conversation.open_events or Flux.just(), _import_ag_ui("encoder").AgUiEncoder
    return _create_response(flux, encoder_class, arguments, {"first_chunk_wait": 0} | options, {})


def _import_ag_ui(module: str) -> Any:
    import_extra("ag_ui.core", "web")
    return import_extra(f"reactive_chat.web.ag_ui.{module}", "web")


def _create_response(
    flux: Any,
    encoder_class: Callable[..., Encoder],
    arguments: tuple[Any, ...],
    options: Mapping[str, Any],
    headers: dict[str, str],
) -> Response:
    for name in options.keys() - ResponseOptions.__optional_keys__:
        raise build_unknown_name_error("option", name, ResponseOptions.__optional_keys__)
    visibility = Visibility(**{name: options[name] for name in Visibility._fields if name in options})
    return import_response_class()(
        flux,
        partial(encoder_class, visibility, *arguments),
        options.get("error_message"),
        options.get("first_chunk_wait", 2.0),
        options.get("heartbeat", 15.0),
        headers | dict(options.get("headers") or {}),
    )
