"""One row's steps in the checkpoint file. They outlast a restart of the row."""

from collections.abc import Callable, Mapping, Sequence
from threading import RLock

import msgspec

from reactive_chat.batches.checkpoint import Checkpoint, Line
from reactive_chat.batches.masking import MaskedRun, mask_run, restore_run
from reactive_chat.batches.migration import LegacyRow
from reactive_chat.batches.row_keys import RowKeys
from reactive_chat.execution.object_digest import digest_object
from reactive_chat.operators._secrets import SecretMasker


class Step(msgspec.Struct, eq=False):
    """A model's run or a tool's result, as the row sees it. A tool loop or a turn has no `run`."""

    key: str
    create_alias: Callable[[Sequence[SecretMasker]], str]
    downstream: Sequence[SecretMasker] = ()
    run: MaskedRun | None = None
    turn_id: str | None = None
    is_live: bool = False
    is_stored: bool = False


class RowStore:
    """Any thread may call it, since a tool or a shared stream runs outside the row's executor."""

    def __init__(
        self, checkpoint: Checkpoint, keys: RowKeys, item_count: int | None, index: int, item: object
    ) -> None:
        self.checkpoint, self.keys = checkpoint, keys
        self.key, self.salt = keys.add_item(item)
        self.legacy = LegacyRow(checkpoint, index, item_count)
        self.lock = RLock()
        self.maskers: list[SecretMasker] = []
        self._lines = {line.key: (offset, line) for offset, line in checkpoint.read(self.key)}
        self._initial_keys = set(self._lines)
        self._steps: dict[str, Step] = {}
        self._context_values: dict[int, tuple[object, bytes]] = {}

    def digest_context(self, context: Mapping[str, object]) -> list[bytes]:
        """Each value is read once per row, because a tool that changes it does not run in a replay."""
        known = self._context_values
        for value in context.values():
            if id(value) not in known:
                known[id(value)] = value, self.keys.digest_context_value(value)
        return sorted([digest_object(name) + known[id(value)][1] for name, value in context.items()])

    def list_finished_call_ids(self) -> list[str]:
        with self.lock:
            runs = [line.run for _, line in self._lines.values()] + [s.run for s in self._steps.values()]
        return [
            result.tool_call_id for run in runs if run for r in run.responses for result in r.tool_results
        ]

    def is_from_earlier_run(self, key: str) -> bool:
        return key in self._initial_keys

    def get_line(self, key: str) -> Line | None:
        return self._lines.get(key, (0, None))[1]

    def find_key(self, alias: str) -> str | None:
        with self.lock:
            return next(
                (key for key, (_, line) in reversed(self._lines.items()) if line.alias == alias), None
            )

    def load_step(self, step: Step) -> None:
        """Set `step.run` to the stored run of its key, if any, with as many secrets restored as possible."""
        with self.lock:
            earlier, line = self._steps.get(step.key), self.get_line(step.key)
            if earlier and earlier.run and (earlier.is_stored or not earlier.is_live):
                step.run, step.is_live = self.restore(earlier.run), earlier.is_live
            elif line and line.run:
                step.run = self.restore(line.run)
            step.is_stored = line is not None

    def restore(self, run: MaskedRun) -> MaskedRun:
        return restore_run(run, self.maskers, self.salt)

    def add_step(self, step: Step) -> None:
        """The next `flush` stores it."""
        with self.lock:
            self._steps[step.key] = step

    def remove_steps(self, keys: Sequence[str]) -> None:
        with self.lock:
            for key in keys:
                self._steps.pop(key, None)
            if offsets := [self._lines.pop(key)[0] for key in keys if key in self._lines]:
                self.checkpoint.write([], offsets)

    def add_masker(self, masker: SecretMasker) -> None:
        """Its secrets are also removed from the steps that are already in the file."""
        with self.lock:
            if masker not in self.maskers:
                self.maskers.append(masker)
                self.write_steps([step for step in self._steps.values() if step.is_stored])

    def flush(self, *, only_new: bool = False) -> None:
        with self.lock:
            self.write_steps([step for step in self._steps.values() if not (only_new and step.is_stored)])
            self.legacy.erase_taken_runs()

    def write_lines(self, lines: list[Line]) -> None:
        """Store each of `lines` that is new, and erase the line that it replaces."""
        with self.lock:
            if lines := [line for line in lines if line != self.get_line(line.key)]:
                replaced = [self._lines[line.key][0] for line in lines if line.key in self._lines]
                offsets = self.checkpoint.write(lines, replaced)
                self._lines.update(
                    {line.key: (offset, line) for offset, line in zip(offsets, lines, strict=True)}
                )

    def write_steps(self, steps: list[Step]) -> None:
        lines = list(map(self._build_line, steps))
        self.write_lines([line for line in lines if line.run or line.alias or line.turn_id])
        for step in steps:
            step.is_stored = True

    def _build_line(self, step: Step) -> Line:
        stored = self.get_line(step.key)
        run = step.run and mask_run(step.run, self.maskers, step.downstream, self.salt)
        if stored and stored.run and run and stored.run.responses == run.responses:
            run = stored.run
        alias = step.create_alias(self.maskers) if self.maskers else stored.alias if stored else None
        return Line(self.key, step.key, run, None if alias == step.key else alias, turn_id=step.turn_id)
