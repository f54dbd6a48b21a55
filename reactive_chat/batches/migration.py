"""Finds a row's runs in the lines of version 1, whose keys have the row's index instead of its content."""

from itertools import chain

from reactive_chat.batches.checkpoint import Checkpoint, Line
from reactive_chat.batches.masking import MaskedRun
from reactive_chat.domain.errors import InvalidDataError
from reactive_chat.domain.prompt import Prompt
from reactive_chat.execution.content_key import digest_parts

# A key can be tested only for one index at a time, so the search for equal requests has to be bounded.
_SEARCH_DISTANCE = 64


class LegacyRow:
    """`item_count` is the length of the batch's input, if that is known."""

    def __init__(self, checkpoint: Checkpoint, index: int, item_count: int | None) -> None:
        self._checkpoint, self._index, self._item_count = checkpoint, index, item_count
        lines = checkpoint.read(index)
        self._offsets = [offset for offset, _ in lines]
        self._runs = {key: runs for _, line in lines for key, runs in line.runs.items()}
        self._has_changed = False

    def take_run(self, identity: object, prompt: Prompt) -> MaskedRun | None:
        """Remove and return the next run of this request. Raises if it may belong to another item."""
        if not self._runs or not (runs := self._runs.get(_build_key(self._index, identity, prompt))):
            return None
        if any(response.tool_results for response in runs[0].responses) and self._is_ambiguous(
            identity, prompt
        ):
            path, count = self._checkpoint.path, self._checkpoint.legacy_row_count
            raise InvalidDataError(
                f"Row {self._index} was not resumed: {path} has tool results of format version 1 for several "
                "rows with its prompt, and does not record their items. To migrate them, run the batch once "
                f"with a list of its first {count} original items, in their original order"
            )
        self._has_changed = True
        return runs.pop(0)

    def erase_taken_runs(self) -> None:
        """Call this once they are stored by content, so that no other item can get them."""
        if self._has_changed:
            rest = {key: runs for key, runs in self._runs.items() if runs}
            lines = [Line(self._index, runs=rest)] if rest else []
            self._offsets, self._has_changed = self._checkpoint.write(lines, self._offsets), False

    def _is_ambiguous(self, identity: object, prompt: Prompt) -> bool:
        """Whether the input's length has changed, and another index has the same request."""
        shift = self._checkpoint.legacy_row_count - (self._item_count or 0)
        distances = chain(range(-_SEARCH_DISTANCE, _SEARCH_DISTANCE + 1), (shift, -shift)) if shift else ()
        indexes = {self._index + distance for distance in distances if distance}
        indexes = {index for index in indexes if 0 <= index < self._checkpoint.legacy_row_count}
        return any(_build_key(index, identity, prompt) in self._checkpoint.legacy_keys for index in indexes)


def _build_key(index: int, identity: object, prompt: Prompt) -> str:
    return digest_parts(index, identity, prompt.messages, prompt.options.on_the_wire()).hex()
