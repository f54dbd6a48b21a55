"""The run log in Redis: a hash, a stream of entries and a list of commands for each run.

Redis deletes a run by its keys' expiry time. The format version is in the keys.
"""

from collections.abc import Collection, Generator, Sequence
from typing import Any

import msgspec

from reactive_chat._internal.redis_client import translate_redis_errors
from reactive_chat.domain.errors import StoreError
from reactive_chat.stores.backends import Redis
from reactive_chat.stores.run_log.base import COMMAND_TOPIC_SUFFIX, RunLog
from reactive_chat.stores.run_log.records import AppendRequest, ReadRequest, RunInfo, RunSnapshot, RunStatus

# The arguments and the result are one MessagePack value each, since redis-py is slow with many values.
_PREAMBLE = """
local prefix, arguments, results, topics = ARGV[1] .. ':', cmsgpack.unpack(ARGV[2]), {}, {}
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function read_fields(id, ...) return unpack(redis.call('HMGET', prefix .. id, ...)) end
local function read_info(id) return {id, read_fields(id, 'status', 'key', 'idempotency_key', 'metadata')} end
local function set_deadline(id, deadline, retention, key)
    redis.call('HSET', prefix .. id, 'deadline', deadline)
    for _, suffix in ipairs({'', ':entries', ':commands'}) do
        redis.call('PEXPIREAT', prefix .. id .. suffix, deadline + retention)
    end
    if key and redis.call('PTTL', prefix .. 'key:' .. key) < deadline + retention - now then
        redis.call('PEXPIREAT', prefix .. 'key:' .. key, deadline + retention)
    end
end
local function list_runs(key)
    local runs = {}
    for _, id in ipairs(key and redis.call('LRANGE', prefix .. 'key:' .. key, 0, -1) or {}) do
        local info = read_info(id)
        if info[2] then table.insert(runs, info) else redis.call('LREM', prefix .. 'key:' .. key, 1, id) end
    end
    return runs
end
"""
_EPILOGUE = """
if #topics > 0 then redis.call('PUBLISH', ARGV[1], table.concat(topics, ' ')) end
return cmsgpack.pack(results)
"""
_CREATE = """
local id, key, idempotency_key, metadata, lease_timeout, retention = unpack(arguments, 1, 6)
local repeated, running
for _, info in ipairs(list_runs(key)) do
    if info[4] == idempotency_key then repeated = info elseif info[2] == 'running' then running = info end
end
if not (repeated or running or read_fields(id, 'status')) then
    redis.call('HSET', prefix .. id, 'status', 'running', 'entry_count', 0, 'metadata', metadata,
        'lease_timeout', lease_timeout, 'retention', retention)
    if idempotency_key then redis.call('HSET', prefix .. id, 'idempotency_key', idempotency_key) end
    if key then
        redis.call('HSET', prefix .. id, 'key', key)
        redis.call('LPUSH', prefix .. 'key:' .. key, id)
    end
    set_deadline(id, now + lease_timeout, retention, key)
end
results = read_fields(id, 'status') and read_info(id) or repeated or running
"""
_FIND = "results = list_runs(arguments)[1] or false"
_APPEND = """
for index, request in ipairs(arguments) do
    local id, expected_count, entries, new_status, error = unpack(request, 1, 5)
    local status, deadline, count, lease_timeout, retention, key =
        read_fields(id, 'status', 'deadline', 'entry_count', 'lease_timeout', 'retention', 'key')
    count = status == 'running' and tonumber(deadline) > now and tonumber(count)
    if count == expected_count then
        for _, entry in ipairs(entries) do
            count = count + 1
            redis.call('XADD', prefix .. id .. ':entries', count .. '-0', 'data', entry)
        end
        redis.call('HSET', prefix .. id, 'entry_count', count, 'status', new_status)
        if error then redis.call('HSET', prefix .. id, 'error', error) end
        set_deadline(id, new_status == 'running' and now + lease_timeout or now, retention, key)
        if #entries > 0 or new_status ~= 'running' then table.insert(topics, id) end
    end
    results[index] = count
end
"""
_APPEND_COMMAND = f"""
local id, command = unpack(arguments)
local status, deadline, retention = read_fields(id, 'status', 'deadline', 'retention')
if status == 'running' then
    redis.call('RPUSH', prefix .. id .. ':commands', command)
    set_deadline(id, deadline, retention)
    topics = {{id .. '{COMMAND_TOPIC_SUFFIX}'}}
end
"""
_READ = """
for index, request in ipairs(arguments) do
    local id, after, limit, commands_after = unpack(request, 1, 4)
    local status, count, deadline, error = read_fields(id, 'status', 'entry_count', 'deadline', 'error')
    local entries = limit > 0
        and redis.call('XRANGE', prefix .. id .. ':entries', after + 1, '+', 'COUNT', limit)
    for position, entry in ipairs(entries or {}) do entries[position] = entry[2][2] end
    local commands = commands_after and redis.call('LRANGE', prefix .. id .. ':commands', commands_after, -1)
    local is_lease_expired = status == 'running' and tonumber(deadline) <= now
    results[index] = status
        and {status, tonumber(count), is_lease_expired, error, entries or {}, commands or {}}
end
"""
_EXPIRE = """
for _, id in ipairs(arguments) do
    local status, deadline = read_fields(id, 'status', 'deadline')
    if status == 'running' and tonumber(deadline) <= now then
        redis.call('HSET', prefix .. id, 'status', 'failed')
        table.insert(topics, id)
    end
end
"""
_DELETE = """
for _, info in ipairs(list_runs(arguments)) do
    local id = info[1]
    if info[2] ~= 'running' or tonumber((read_fields(id, 'deadline'))) <= now then
        redis.call('DEL', prefix .. id, prefix .. id .. ':entries', prefix .. id .. ':commands')
        redis.call('LREM', prefix .. 'key:' .. arguments, 1, id)
    end
end
"""


class RedisRunLog(Redis, RunLog):
    def create_run(self, run: RunInfo, lease_timeout: float, retention: float) -> RunInfo:
        fields = run.id, run.key, run.idempotency_key, msgspec.json.encode(run.metadata).decode()
        milliseconds = round(lease_timeout * 1000), round(retention * 1000)
        return _decode_info(*self._run_log_script(_CREATE, fields + milliseconds))

    def find_run(self, key: str) -> RunInfo | None:
        fields = self._run_log_script(_FIND, key)
        return _decode_info(*fields) if fields else None

    def append_entries(self, requests: Sequence[AppendRequest]) -> list[int | None]:
        arguments = [
            (
                r.run_id,
                r.entry_count,
                list(map(bytes.decode, r.entries)),
                r.status,
                r.error and r.error.decode(),
            )
            for r in requests
        ]
        return [None if count is False else count for count in self._run_log_script(_APPEND, arguments)]

    def append_command(self, run_id: str, command: bytes) -> None:
        self._run_log_script(_APPEND_COMMAND, (run_id, command.decode()))

    def read_runs(self, requests: Sequence[ReadRequest]) -> list[RunSnapshot | None]:
        results = self._run_log_script(_READ, list(map(msgspec.structs.astuple, requests)))
        return [_decode_snapshot(*fields) if fields else None for fields in results]

    def expire_runs(self, run_ids: Sequence[str]) -> None:
        if run_ids:
            self._run_log_script(_EXPIRE, run_ids)

    def delete_runs(self, key: str) -> None:
        self._run_log_script(_DELETE, key)

    def watch_runs(self, timeout: float) -> Generator[Collection[str]]:
        with translate_redis_errors(), self._redis.pubsub() as pubsub:
            pubsub.subscribe(self._build_key("runs", "v1"))
            while True:  # The first message confirms the subscription.
                message = pubsub.get_message(timeout=timeout)
                yield message["data"].decode().split() if message and message["type"] == "message" else ()

    def _run_log_script(self, script: str, arguments: object) -> Any:
        prefix, encoded = self._build_key("runs", "v1"), msgspec.msgpack.encode(arguments)
        try:
            return msgspec.msgpack.decode(
                self._execute("EVAL", _PREAMBLE + script + _EPILOGUE, 0, prefix, encoded)
            )
        except UnicodeError as error:
            raise StoreError(f"The run log is corrupt: {error}") from None


# Lua has `false` for a missing value.
def _decode_info(run_id: str, status: str, key: Any, idempotency_key: Any, metadata: str) -> RunInfo:
    return RunInfo(
        run_id, RunStatus(status), key or None, idempotency_key or None, msgspec.json.decode(metadata)
    )


def _decode_snapshot(status: str, count: int, is_expired: bool, error: Any, *lists: list[str]) -> RunSnapshot:
    entries, commands = [list(map(str.encode, documents)) for documents in lists]
    return RunSnapshot(
        RunStatus(status), count, is_expired, error.encode() if error else None, entries, commands
    )
