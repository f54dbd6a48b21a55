"""The run log in PostgreSQL. A batch takes one round trip, and NOTIFY wakes the followers."""

import json
from collections.abc import Collection, Generator, Sequence
from hashlib import sha256
from operator import itemgetter

import msgspec

from reactive_chat.stores.postgres.backend import ACQUIRE_LOCK, Postgres
from reactive_chat.stores.postgres.encoding import SELECT_DATA, encode_key, encode_record, encode_value
from reactive_chat.stores.run_log.base import COMMAND_TOPIC_SUFFIX, RunLog
from reactive_chat.stores.run_log.records import AppendRequest, ReadRequest, RunInfo, RunSnapshot, RunStatus

_MAX_SECONDS = 1e11  # Keeps timestamps in range.
_DELETE_BATCH_SIZE = 100
_IS_RETAINED = "deadline + retention > now()"
_HAS_EXPIRED = "status = 'running' AND deadline <= now()"
_TOPIC = "encode(sha256(convert_to(runs.id, 'UTF8')), 'hex')"
_NOTIFY = f"pg_notify(%(schema)s, {_TOPIC})"

_CREATE = f"""
{ACQUIRE_LOCK};
DELETE FROM runs WHERE id = %(id)s AND NOT {_IS_RETAINED};
WITH existing AS (
    SELECT status, {SELECT_DATA} FROM runs WHERE {_IS_RETAINED}
    AND (id = %(id)s OR key = %(key)s AND (idempotency_key = %(idempotency_key)s OR status = 'running'))
    ORDER BY id = %(id)s DESC, idempotency_key = %(idempotency_key)s IS TRUE DESC LIMIT 1
), created AS (
    INSERT INTO runs (id, key, idempotency_key, status, deadline, lease_timeout, retention,
        earliest_deletion, data, raw_data)
    SELECT %(id)s, %(key)s, %(idempotency_key)s, 'running', now() + lease_timeout, lease_timeout, retention,
        now() + retention, %(data)s, %(raw_data)s
    FROM make_interval(secs => %(lease_timeout)s) lease_timeout,
        make_interval(secs => %(retention)s) retention
    WHERE NOT EXISTS (SELECT FROM existing))
SELECT * FROM existing"""
_FIND = f"""
SELECT status, {SELECT_DATA} FROM runs WHERE key = %(key)s AND {_IS_RETAINED}
ORDER BY position DESC LIMIT 1"""
# Batches lock their rows in the order of the ids, so that they cannot deadlock. LATERAL makes each request
# one index lookup: the planner cannot estimate a recordset, and may choose a quadratic join.
_APPEND_ENTRIES = f"""
WITH locked AS (
    SELECT * FROM json_to_recordset(%(requests)s)
        request(id text, expected_count integer, entries json, status text, data text, raw_data bytea),
    LATERAL (SELECT entry_count FROM runs WHERE id = request.id AND status = 'running' AND deadline > now()
        FOR NO KEY UPDATE) run
), updated AS (
    UPDATE runs SET entry_count = expected_count + json_array_length(entries), status = locked.status,
        error = locked.data::json, raw_error = locked.raw_data,
        deadline = now() + CASE locked.status WHEN 'running' THEN lease_timeout ELSE '0' END
    FROM locked WHERE runs.id = locked.id AND locked.entry_count = expected_count
    RETURNING runs.id, expected_count, entries,
        CASE WHEN runs.entry_count > expected_count OR runs.status <> 'running' THEN {_NOTIFY} END
), inserted AS (
    INSERT INTO run_entries SELECT id, expected_count + ordinality, data::json, raw_data
    FROM updated, ROWS FROM (json_to_recordset(entries) AS (data text, raw_data bytea)) WITH ORDINALITY)
SELECT id, entry_count + CASE entry_count WHEN expected_count THEN json_array_length(entries) ELSE 0 END
FROM locked"""
_APPEND_COMMAND = f"""
WITH updated AS (
    UPDATE runs SET command_count = command_count + 1
    WHERE id = %(id)s AND status = 'running' AND {_IS_RETAINED}
    RETURNING id, command_count, pg_notify(%(schema)s, {_TOPIC} || '{COMMAND_TOPIC_SUFFIX}'))
INSERT INTO run_commands SELECT id, command_count, %(data)s, %(raw_data)s FROM updated"""
_READ = f"""
SELECT index, status, entry_count, {_HAS_EXPIRED}, coalesce(raw_error, convert_to(error::text, 'UTF8')),
    ARRAY(SELECT {SELECT_DATA} FROM run_entries entry WHERE run_id = runs.id
        AND entry.position > after AND entry.position <= after + max_count ORDER BY entry.position),
    ARRAY(SELECT {SELECT_DATA} FROM run_commands command WHERE run_id = runs.id
        AND command.position > commands_after ORDER BY command.position)
FROM json_to_recordset(%(requests)s)
    request(index integer, id text, after bigint, max_count bigint, commands_after bigint),
LATERAL (SELECT * FROM runs WHERE id = request.id AND {_IS_RETAINED} LIMIT 1) runs"""
_EXPIRE = f"""
UPDATE runs SET status = 'failed' WHERE id = ANY (ARRAY(
    SELECT id FROM runs WHERE id = ANY (%(ids)s) AND {_HAS_EXPIRED}
    ORDER BY id COLLATE "C" FOR NO KEY UPDATE))
RETURNING {_NOTIFY}"""
_DELETE = f"""
DELETE FROM runs WHERE id = ANY (ARRAY(
    SELECT id FROM runs WHERE earliest_deletion <= now() AND NOT {_IS_RETAINED}
    LIMIT {_DELETE_BATCH_SIZE} FOR UPDATE SKIP LOCKED))
RETURNING id"""
_DELETE_BY_KEY = "DELETE FROM runs WHERE key = %(key)s AND (status <> 'running' OR deadline <= now())"


class PostgresRunLog(Postgres, RunLog):
    def create_run(self, run: RunInfo, lease_timeout: float, retention: float) -> RunInfo:
        names = {"id": run.id, "key": run.key, "idempotency_key": run.idempotency_key}
        rows = self._execute(
            _CREATE,
            lock_name=f"run {encode_key(run.id if run.key is None else run.key)}",
            lease_timeout=min(lease_timeout, _MAX_SECONDS),
            retention=min(retention, _MAX_SECONDS),
            **{column: name and encode_key(name) for column, name in names.items()},
            **encode_value(names | {"metadata": run.metadata}),
        )
        return _decode_run(*rows[0]) if rows else run

    def find_run(self, key: str) -> RunInfo | None:
        rows = self._execute(_FIND, key=encode_key(key))
        return _decode_run(*rows[0]) if rows else None

    def append_entries(self, requests: Sequence[AppendRequest]) -> list[int | None]:
        ids = [encode_key(request.run_id) for request in requests]
        rows = [
            {"id": id, "expected_count": request.entry_count, "status": request.status}
            | {"entries": [encode_record(entry) for entry in request.entries]}
            | (encode_record(request.error) if request.error else {})
            for id, request in zip(ids, requests, strict=True)
        ]
        rows.sort(key=itemgetter("id"))
        entry_counts = dict(self._execute(_APPEND_ENTRIES, requests=_encode_batch(rows)))
        return [entry_counts.get(id) for id in ids]

    def append_command(self, run_id: str, command: bytes) -> None:
        self._execute(_APPEND_COMMAND, id=encode_key(run_id), **encode_record(command))

    def read_runs(self, requests: Sequence[ReadRequest]) -> list[RunSnapshot | None]:
        rows = [
            {"index": index, "id": encode_key(request.run_id), "after": request.after}
            | {"max_count": request.limit, "commands_after": request.commands_after}
            for index, request in enumerate(requests)
        ]
        snapshots: list[RunSnapshot | None] = [None] * len(requests)
        for index, status, *fields in self._execute(_READ, requests=_encode_batch(rows)):
            snapshots[index] = RunSnapshot(RunStatus(status), *fields)
        return snapshots

    def expire_runs(self, run_ids: Sequence[str]) -> None:
        if run_ids:
            self._execute(_EXPIRE, ids=[encode_key(run_id) for run_id in run_ids])
        while len(self._execute(_DELETE)) == _DELETE_BATCH_SIZE:
            pass

    def delete_runs(self, key: str) -> None:
        self._execute(_DELETE_BY_KEY, key=encode_key(key))

    def get_topic(self, run_id: str) -> str:
        """A hash, since a run id grants access to its run, and every role can receive notifications."""
        return sha256(encode_key(run_id).encode()).hexdigest()

    def watch_runs(self, timeout: float) -> Generator[Collection[str]]:
        return self._pool.listen(self.schema, timeout)


def _encode_batch(items: Sequence[object]) -> str:
    """One JSON parameter is much cheaper to adapt than an array for each column."""
    return msgspec.json.encode(items).decode()


def _decode_run(status: str, data: bytes) -> RunInfo:
    return RunInfo(status=RunStatus(status), **json.loads(data))
