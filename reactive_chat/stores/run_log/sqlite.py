"""The run log in SQLite. The format version is in the names of the tables."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic, sleep, time
from typing import Any

import msgspec

from reactive_chat.stores.backends import SQLite
from reactive_chat.stores.run_log.base import COMMAND_TOPIC_SUFFIX, RunLog
from reactive_chat.stores.run_log.records import AppendRequest, ReadRequest, RunInfo, RunSnapshot, RunStatus

_POLL_SECONDS = 0.01
_LIST = "(run INTEGER, position INTEGER, data TEXT, PRIMARY KEY (run, position)) WITHOUT ROWID"
_SCHEMA = (
    "TABLE IF NOT EXISTS runs_v1 (number INTEGER PRIMARY KEY, id TEXT UNIQUE, status TEXT, key TEXT,"
    " idempotency_key TEXT, metadata TEXT, lease_timeout REAL, retention REAL, deadline REAL,"
    " entry_count INTEGER DEFAULT 0, error TEXT)",
    "INDEX IF NOT EXISTS runs_v1_key ON runs_v1 (key)",
    f"TABLE IF NOT EXISTS run_entries_v1 {_LIST}",
    f"TABLE IF NOT EXISTS run_commands_v1 {_LIST}",
    "TABLE IF NOT EXISTS run_changes_v1 (revision INTEGER PRIMARY KEY AUTOINCREMENT, topics TEXT)",
)
_RETAINED_CHANGE_COUNT = 256
_FIND = (
    "SELECT id, status, key, idempotency_key, metadata FROM runs_v1"
    " WHERE deadline + retention > ? AND {} ORDER BY number DESC LIMIT 1"
)
_READ = "SELECT CAST(data AS BLOB) FROM {} WHERE run = ? AND position > ? ORDER BY position LIMIT ?"


class SQLiteRunLog(SQLite, RunLog):
    _next_append_time = 0.0

    def create_run(self, run: RunInfo, lease_timeout: float, retention: float) -> RunInfo:
        with self._open_run_tables() as db:
            if existing := (
                _find_run(db, "id = ?", run.id)
                or _find_run(db, "key = ? AND idempotency_key = ?", run.key, run.idempotency_key)
                or _find_run(db, "key = ? AND status = 'running'", run.key)
            ):
                return existing
            row = run.id, run.status, run.key, run.idempotency_key, msgspec.json.encode(run.metadata).decode()
            lease = lease_timeout, retention, time() + lease_timeout
            db.execute("INSERT INTO runs_v1 VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, 0, NULL)", row + lease)
            return run

    def find_run(self, key: str) -> RunInfo | None:
        with self._open_run_tables(is_read_only=True) as db:
            return _find_run(db, "key = ?", key)

    def append_entries(self, requests: Sequence[AppendRequest]) -> list[int | None]:
        # SQLite's lock is not fair. Holding it at most half of the time lets other connections acquire it.
        sleep(max(0.0, self._next_append_time - monotonic()))
        with self._open_run_tables(is_urgent=True) as db:  # A burst of other writes must not expire a lease.
            start_time = monotonic()
            counts = [_append(db, request) for request in requests]
            _publish(db, [r.run_id for r in requests if r.entries or r.status is not RunStatus.RUNNING])
        self._next_append_time = 2 * monotonic() - start_time
        return counts

    def append_command(self, run_id: str, command: bytes) -> None:
        with self._open_run_tables() as db:
            db.execute(
                "INSERT INTO run_commands_v1"
                " SELECT number, (SELECT count(*) + 1 FROM run_commands_v1 WHERE run = number), ?"
                " FROM runs_v1 WHERE id = ? AND status = 'running'",
                (command.decode(), run_id),
            )
            _publish(db, [run_id + COMMAND_TOPIC_SUFFIX])

    def read_runs(self, requests: Sequence[ReadRequest]) -> list[RunSnapshot | None]:
        with self._open_run_tables(is_read_only=True) as db:
            return [_read(db, request) for request in requests]

    def expire_runs(self, run_ids: Sequence[str]) -> None:
        with self._open_run_tables() as db:
            now = time()
            db.executemany(
                "UPDATE runs_v1 SET status = 'failed' WHERE id = ? AND status = 'running' AND deadline <= ?",
                [(run_id, now) for run_id in run_ids],
            )
            _delete_runs(db, "deadline + retention <= ?", now)
            _publish(db, run_ids)

    def delete_runs(self, key: str) -> None:
        with self._open_run_tables() as db:
            _delete_runs(db, "key = ? AND (status <> 'running' OR deadline <= ?)", key, time())

    def watch_runs(self, timeout: float) -> Generator[Collection[str]]:
        with self._open_run_tables(is_read_only=True) as db:
            [(revision,)] = db.execute("SELECT coalesce(max(revision), 0) FROM run_changes_v1")
        yield ()
        while True:
            sleep(min(timeout, _POLL_SECONDS))
            with self._open_run_tables(is_read_only=True) as db:
                rows = db.execute("SELECT * FROM run_changes_v1 WHERE revision > ?", (revision,)).fetchall()
            revision = max(rows)[0] if rows else revision
            yield {topic for _, topics in rows for topic in topics.split()}

    @contextmanager
    def _open_run_tables(self, *, is_read_only: bool = False, is_urgent: bool = False) -> Iterator[Any]:
        query = "SELECT 1 FROM sqlite_master WHERE name = 'run_changes_v1'"
        if is_read_only:
            with self._file.transaction("DEFERRED", is_urgent=True) as db:
                if db.execute(query).fetchone():
                    yield db
                    return
        with self._file.transaction(is_urgent=is_urgent) as db:
            for definition in () if db.execute(query).fetchone() else _SCHEMA:
                db.execute(f"CREATE {definition}")
            yield db


def _find_run(db: Any, condition: str, *values: object) -> RunInfo | None:
    row = db.execute(_FIND.format(condition), (time(), *values)).fetchone()
    return RunInfo(row[0], RunStatus(row[1]), row[2], row[3], msgspec.json.decode(row[4])) if row else None


def _delete_runs(db: Any, condition: str, *values: object) -> None:
    for table in ("run_entries_v1", "run_commands_v1"):
        db.execute(f"DELETE FROM {table} WHERE run IN (SELECT number FROM runs_v1 WHERE {condition})", values)
    db.execute(f"DELETE FROM runs_v1 WHERE {condition}", values)


def _append(db: Any, request: AppendRequest) -> int | None:
    query = "SELECT number, entry_count, lease_timeout FROM runs_v1"
    query += " WHERE id = ? AND status = 'running' AND deadline > ?"
    if (row := db.execute(query, (request.run_id, time())).fetchone()) is None:
        return None
    number, count, lease_timeout = row
    if count == request.entry_count:
        rows = [
            (number, position, entry.decode()) for position, entry in enumerate(request.entries, count + 1)
        ]
        db.executemany("INSERT INTO run_entries_v1 VALUES (?, ?, ?)", rows)
        count += len(rows)
        deadline = time() + (lease_timeout if request.status is RunStatus.RUNNING else 0)
        db.execute(
            "UPDATE runs_v1 SET entry_count = ?, status = ?, error = ?, deadline = ? WHERE number = ?",
            (count, request.status, request.error and request.error.decode(), deadline, number),
        )
    return int(count)


def _read(db: Any, request: ReadRequest) -> RunSnapshot | None:
    query = "SELECT number, status, entry_count, deadline, CAST(error AS BLOB) FROM runs_v1"
    row = db.execute(
        f"{query} WHERE id = ? AND deadline + retention > ?", (request.run_id, time())
    ).fetchone()
    if row is None:
        return None
    number, status, count, deadline, error = row

    def read_list(table: str, after: int | None, limit: int) -> list[bytes]:
        if after is None or not limit:
            return []
        return [data for (data,) in db.execute(_READ.format(table), (number, after, limit))]

    entries = read_list("run_entries_v1", request.after, request.limit)
    commands = read_list("run_commands_v1", request.commands_after, -1)
    is_lease_expired = status == RunStatus.RUNNING and deadline <= time()
    return RunSnapshot(RunStatus(status), count, is_lease_expired, error, entries, commands)


def _publish(db: Any, topics: Sequence[str]) -> None:
    if topics:
        revision = db.execute("INSERT INTO run_changes_v1 VALUES (NULL, ?)", (" ".join(topics),)).lastrowid
        db.execute("DELETE FROM run_changes_v1 WHERE revision <= ?", (revision - _RETAINED_CHANGE_COUNT,))
