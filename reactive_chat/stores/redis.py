"""The store that implements every interface on a Redis server."""

from reactive_chat.stores.base import Store
from reactive_chat.stores.history.redis import RedisHistory
from reactive_chat.stores.ledger.redis import RedisLedger
from reactive_chat.stores.responses.redis import RedisResponses
from reactive_chat.stores.run_log.redis import RedisRunLog


class RedisStore(RedisRunLog, RedisLedger, RedisHistory, RedisResponses, Store):
    """Stores conversations, ledgers, runs and responses on a Redis server that many machines can share.

    Args:
        url: The server's URL. The store connects on first use.
        prefix: The prefix of every Redis key.

    Raises:
        ConfigurationError: The `redis` extra is not installed.
    """
