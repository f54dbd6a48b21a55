"""Detects fatal errors and consecutive failures, which stop a batch."""

from collections.abc import Collection

from reactive_chat.domain.errors import AllModelsFailedError, AuthenticationError, QuotaExceededError


def is_fatal(error: Exception) -> bool:
    if isinstance(error, AllModelsFailedError):
        return bool(error.errors) and all(map(is_fatal, error.errors))
    return isinstance(error, (AuthenticationError, QuotaExceededError))


class ConsecutiveFailureCounter:
    """Counts by start order, not by end order: failed rows end sooner, so they cluster in time."""

    def __init__(self) -> None:
        self._length_by_endpoint: dict[int, int] = {}

    def add(self, sequence_number: int, running: Collection[int], started_count: int) -> int:
        """Record that row `sequence_number` failed, and return the length of its sequence of failures."""
        lengths = self._length_by_endpoint
        before, after = lengths.pop(sequence_number - 1, 0), lengths.pop(sequence_number + 1, 0)
        length = lengths[sequence_number - before] = lengths[sequence_number + after] = before + 1 + after
        if len(lengths) > 4 * len(running) + 64:
            self._length_by_endpoint = {
                end: size
                for end, size in lengths.items()
                if end - 1 in running or end + 1 in running or end + 1 == started_count
            }
        return length
