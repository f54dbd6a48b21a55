"""The interface of the store behind a `RunManager`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Sequence

from reactive_chat.stores.backends import Backend
from reactive_chat.stores.run_log.records import AppendRequest, ReadRequest, RunInfo, RunSnapshot

COMMAND_TOPIC_SUFFIX = ":commands"


class RunLog(Backend, ABC):
    """Stores each run's status, entries and commands. Entries and commands are opaque JSON documents.

    A run has a deadline, on the store's clock. While the run is running, that is the end of its lease.
    Afterwards it is the time at which the run ended. `retention` seconds after the deadline, whatever the
    status, every method treats the run as unknown.

    All methods block, are thread-safe, are atomic for each run, and raise `StoreError` if the store is
    unavailable.
    """

    @abstractmethod
    def create_run(self, run: RunInfo, lease_timeout: float, retention: float) -> RunInfo:
        """Create `run`, unless another run of its key prevents that. This is atomic for the key.

        Args:
            run: The new run. Its status is `RUNNING`. It has an `idempotency_key` only if it has a `key`.
            lease_timeout: The seconds from now, and from each later append, to the run's deadline.
            retention: The seconds for which the run is kept after its deadline.

        Returns:
            The first that exists: the run with the same id; the run with the same key and idempotency key;
            the key's run whose status is `RUNNING`, even if its lease has expired; the new run.
        """

    @abstractmethod
    def find_run(self, key: str) -> RunInfo | None:
        """Return the most recently created run of `key` that is still retained, or None."""

    @abstractmethod
    def append_entries(self, requests: Sequence[AppendRequest]) -> list[int | None]:
        """Apply each request whose run is running, holds its lease and has `entry_count` entries.

        Applying a request adds its entries, sets the status and the error, and moves the deadline: to now
        if the run ends, and otherwise to `lease_timeout` from now.

        Args:
            requests: At most one for each run.

        Returns:
            For each request, the run's resulting number of entries, whether or not `entry_count` matched.
            None if the run is unknown, had already ended, or its lease has expired.
        """

    @abstractmethod
    def append_command(self, run_id: str, command: bytes) -> None:
        """Add `command` to the commands of the run `run_id`, if its status is `RUNNING`."""

    @abstractmethod
    def read_runs(self, requests: Sequence[ReadRequest]) -> list[RunSnapshot | None]:
        """Return a snapshot for each of `requests`, or None if its run is unknown. A run may be repeated."""

    @abstractmethod
    def expire_runs(self, run_ids: Sequence[str]) -> None:
        """Set each of `run_ids` whose lease has expired to `FAILED`, without moving its deadline.

        Also delete all data of every run whose retention has passed, unless the store does that itself.
        """

    @abstractmethod
    def delete_runs(self, key: str) -> None:
        """Delete all data of each run of `key` that has ended, or whose lease has expired."""

    def get_topic(self, run_id: str) -> str:
        """Return the topic of the run `run_id`. Override it to keep run ids out of notifications."""
        return run_id

    @abstractmethod
    def watch_runs(self, timeout: float) -> Generator[Collection[str]]:
        """Yield a topic for each change that any process makes, until the generator is closed.

        The topic of new entries or a new status is `get_topic(run_id)`. That of a new command also has
        `COMMAND_TOPIC_SUFFIX`. A lease renewal has none. Extra topics are harmless, and a lost one delays
        readers until they next poll.

        Args:
            timeout: The maximum seconds to block. An empty collection is yielded after that time.

        Yields:
            First an empty collection, as soon as no later change can be missed. Then the topics of the
            changes since the previous item.
        """
