"""Conversation history in Redis: a list for each conversation, and a set of the ids."""

from reactive_chat.stores.backends import Redis
from reactive_chat.stores.history.base import History

# Idempotent, because the client may resend a command after a lost reply.
_APPEND = """
if not redis.call('LPOS', KEYS[1], ARGV[2], 'RANK', -1, 'MAXLEN', 32) then
    redis.call('RPUSH', KEYS[1], ARGV[2])
end
redis.call('SADD', KEYS[2], ARGV[1])
"""
_REPLACE = """
local index = redis.call('LPOS', KEYS[1], ARGV[2], 'RANK', -1)
if not index then return 0 end
if ARGV[3] == '' then
    redis.call('LREM', KEYS[1], -1, ARGV[2])
else
    redis.call('LSET', KEYS[1], index, ARGV[3])
end
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('SREM', KEYS[2], ARGV[1]) end
return 1
"""
_DELETE = "redis.call('DEL', KEYS[1]) redis.call('SREM', KEYS[2], ARGV[1])"


class RedisHistory(Redis, History):
    def conversations(self) -> list[str]:
        return sorted(name.decode() for name in self._execute("SMEMBERS", self._build_key("history")))

    def read_records(self, conversation: str, last: int | None) -> list[bytes]:
        return list(self._execute("LRANGE", self._build_key("history", conversation), -(last or 0), -1))

    def append_record(self, conversation: str, record: bytes) -> None:
        self._run_history_script(_APPEND, conversation, record)

    def replace_record(self, conversation: str, old: bytes, new: bytes | None) -> bool:
        return self._run_history_script(_REPLACE, conversation, old, new or b"")

    def delete_records(self, conversation: str) -> None:
        self._run_history_script(_DELETE, conversation)

    def _run_history_script(self, script: str, conversation: str, *records: bytes) -> bool:
        keys = self._build_key("history", conversation), self._build_key("history")
        return bool(self._execute("EVAL", script, len(keys), *keys, conversation, *records))
