"""Conversation memory: stored turns are sent before a request, and its own turn is stored when it ends."""

from functools import partial

from reactive_chat._internal.validation import check_type
from reactive_chat.advisors._memory.run import MemoryRun
from reactive_chat.advisors._memory.summarizer import COMPACTION_KEY
from reactive_chat.advisors._memory.turn import CLIENT_HISTORY_KEY, continues_turn
from reactive_chat.advisors._memory.window import Window
from reactive_chat.advisors.chain import Next
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.advisors.steering import select_question
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.context_keys import create_run, with_request_context
from reactive_chat.execution.object_digest import digest_object
from reactive_chat.execution.steering import SteeringEntry
from reactive_chat.flux import Flux
from reactive_chat.models.base import ChatModel
from reactive_chat.models.custom import adapt_model
from reactive_chat.stores import History, InProcessStore
from reactive_chat.stores.history.records import validate_conversation_id


def memory(
    store: History | None = None,
    *,
    max_messages: int | None = 100,
    max_tokens: int | None = None,
    compact_with: ChatModel | None = None,
) -> Memory:
    """Store each conversation, which `.context(conversation_id=)` names, and send it with later requests.

    Args:
        store: Where turns are stored. By default, a new `InProcessStore`.
        max_messages: The maximum number of messages to send, system messages aside, or None for no limit.
        max_tokens: The maximum estimated size of the prompt, or None for no limit.
        compact_with: A model that summarizes the turns that no longer fit. The summary is stored, and sent
            in their place. By default, they are not sent.

    Returns:
        An advisor.

    Raises:
        ConfigurationError: If `store` is not a `History`, a limit is less than 1, or `compact_with` is
            not a model.
    """
    check_type("store", store, History | None, "a History, such as SQLiteStore(path)")
    model = None if compact_with is None else adapt_model(compact_with)
    return Memory(InProcessStore() if store is None else store, Window(max_messages, max_tokens, model))


class Memory:
    """The advisor that `memory()` returns.

    Args:
        store: Where turns are stored. It is kept as the attribute `store`.
        window: The limits on what is sent.
    """

    def __init__(self, store: History, window: Window) -> None:
        self.store = store
        self._window = window

    def __call__(self, request: ChatRequest, next: Next) -> Flux[ChatResponse]:
        if isinstance(entry := request.steering, SteeringEntry):  # The running turn stores it.
            entry.stored = select_question(request)
            return next(request)
        conversation_id = validate_conversation_id(request.context.get("conversation_id"))
        if request.toolbox.log or COMPACTION_KEY in request.context:
            raise ConfigurationError("This request has two memory() advisors, which would repeat its history")
        if CLIENT_HISTORY_KEY in request.context:
            raise ConfigurationError(
                "FrontEndRequest.apply() did not find this memory(), so the client's history is unverified. "
                "Add memory() to the spec before apply() or start(), and do not wrap it in another advisor"
            )
        start = partial(MemoryRun, self.store, self._window, conversation_id, request, next)
        if not continues_turn(request):
            return Flux(start)
        # A turn can be continued only once, so a checkpoint has to replay this run without the store.
        identify = partial(digest_object, request.toolbox.decisions)
        return with_request_context(create_run(identify, request.prompt, start), request.context)
