"""The values that a `RunLog` takes and returns. Each `bytes` value is UTF-8 JSON."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct


class RunStatus(StrEnum):
    """The state of a run. It changes once, from `RUNNING` to one of the others."""

    RUNNING = "running"
    COMPLETED = "completed"
    STOPPED = "stopped"
    FAILED = "failed"


class RunInfo(Struct, frozen=True):
    """A run, with the arguments of the `start` call that created it.

    Attributes:
        id: The run id.
        status: The run's status.
        key: The application's name for a series of runs, such as a conversation id.
        idempotency_key: Identifies the request that started the run, among the runs of `key`.
        metadata: The application's JSON data.
    """

    id: str
    status: RunStatus
    key: str | None = None
    idempotency_key: str | None = None
    metadata: Any = None


class AppendRequest(Struct, frozen=True):
    """A producer's write to one run. With no entries and the status `RUNNING`, it only renews the lease.

    Attributes:
        run_id: The run id.
        entry_count: The number of entries that the run must have for the write to apply.
        entries: The new entries. The first gets the position `entry_count + 1`.
        status: The status after the write.
        error: The error, if `status` is `FAILED`.
    """

    run_id: str
    entry_count: int
    entries: Sequence[bytes] = ()
    status: RunStatus = RunStatus.RUNNING
    error: bytes | None = None


class ReadRequest(Struct, frozen=True):
    """A read of one run's state.

    Attributes:
        run_id: The run id.
        after: The number of entries to skip.
        limit: The maximum number of entries to return.
        commands_after: The number of commands to skip, or None to return no commands.
    """

    run_id: str
    after: int = 0
    limit: int = 0
    commands_after: int | None = None


class RunSnapshot(Struct, frozen=True):
    """The state of a run at one instant.

    Attributes:
        status: The stored status.
        entry_count: The total number of entries.
        is_lease_expired: Whether the status is `RUNNING` and the lease's deadline has passed.
        error: The error that the producer wrote. It is None for a run that `expire_runs` ended.
        entries: The requested entries, in order.
        commands: The requested commands, in order.
    """

    status: RunStatus
    entry_count: int
    is_lease_expired: bool = False
    error: bytes | None = None
    entries: Sequence[bytes] = ()
    commands: Sequence[bytes] = ()
