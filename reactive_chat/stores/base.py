"""The base class of the stores that hold both conversations and runs."""

from reactive_chat.stores.history.base import History
from reactive_chat.stores.history.records import ConversationId, validate_conversation_id
from reactive_chat.stores.run_log.base import RunLog


class Store(RunLog, History):
    def clear(self, conversation_id: ConversationId) -> None:
        """Delete all turns of the conversation `conversation_id`, and the ended runs with that `key`."""
        super().clear(conversation_id)
        self.delete_runs(validate_conversation_id(conversation_id))
