"""The store that implements every interface in memory."""

from reactive_chat.stores.base import Store
from reactive_chat.stores.history.in_process import InProcessHistory
from reactive_chat.stores.ledger.in_process import InProcessLedger
from reactive_chat.stores.responses.in_process import InProcessResponses
from reactive_chat.stores.run_log.in_process import InProcessRunLog


class InProcessStore(InProcessRunLog, InProcessLedger, InProcessHistory, InProcessResponses, Store):
    """Stores conversations, ledgers, runs and responses in memory, for the lifetime of the process.

    A pickled or forked copy has the same contents, and is independent of the original.
    """
