"""Decides, for one attempt at a row, which steps are replayed, and when the row has to start again."""

from collections.abc import Callable
from functools import partial

from reactive_chat.batches.checkpoint import Line
from reactive_chat.batches.masking import MaskedRun
from reactive_chat.batches.row_keys import create_key
from reactive_chat.batches.row_store import RowStore, Step
from reactive_chat.domain.errors import ChatError, ConfigurationError
from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata
from reactive_chat.execution.object_digest import digest_object


class RowCheckpoint:
    """After `on_abort`, the row must start again if `must_restart`, and otherwise fail with `abort_error`."""

    def __init__(self, store: RowStore, row_index: int, on_abort: Callable[[], None]) -> None:
        self.store, self._row_index, self._on_abort = store, row_index, on_abort
        self.is_open, self.must_restart = True, False
        self.unfinished_runs: dict[object, Callable[[], None]] = {}
        """For each live run, a function that adds what has arrived to the store."""
        self.abort_error: Exception | None = None
        self.save_error: Exception | None = None
        self._replayed: dict[str, Step] = {}
        self._masked_runs: dict[str, MaskedRun] = {}
        self._responses: dict[str, list[ChatResponse]] = {}
        self._live_keys: set[str] = set()

    @property
    def is_fully_replayed(self) -> bool:
        return bool(self._replayed) and not self._live_keys

    @property
    def live_step_count(self) -> int:
        return len(self._live_keys)

    @property
    def replayed_responses(self) -> list[ChatResponse]:
        """One for each replayed request. Those of sub-agents have no generations."""
        return [response for responses in self._responses.values() for response in responses]

    def load_step(self, step: Step) -> None:
        """Set `step.run` if it is stored. After a masked replay, the step may be found by its alias."""
        store = self.store
        if self.abort_error:
            raise self.abort_error
        if self._masked_runs and not store.get_line(step.key):
            key = store.find_key(step.create_alias(store.maskers))
            step.key = key if key and key not in self._replayed else step.key
        store.load_step(step)

    def begin_replay(self, step: Step, run: MaskedRun, metered: list[ChatResponse]) -> None:
        self.store.add_step(step)
        self._replayed[step.key] = step
        if not run.is_exact:
            self._masked_runs[step.key] = run
            # A call without a result could be approved later, and would run with masked arguments.
            outputs = [generation.output for r in run.responses for generation in r.generations]
            call_ids = {call.id for output in outputs if output for call in output.tool_calls}
            has_open_calls = not call_ids.issubset(self.store.list_finished_call_ids())
            if has_open_calls or not run.masks <= {masker.mask for masker in step.downstream}:
                self.require_exact_replay()
        if not step.is_live:
            self._responses[step.key] = metered

    def begin_live_step(self, step: Step) -> None:
        self.require_exact_replay()
        step.is_live, step.is_stored = True, False
        self._live_keys.add(step.key)

    def require_exact_replay(self) -> None:
        """If a masked run was replayed, abort the row: what follows may depend on the real text."""
        if not self._masked_runs:
            return
        keys = [key for key, run in self._masked_runs.items() if not self.store.restore(run).is_exact]
        if keys and self.store.list_finished_call_ids():
            problem = (
                f"Row {self._row_index} was not resumed: it needs text that redact() kept out of the "
                "checkpoint, and its tools have already run. To run the row and its tools again, delete the "
                f"lines that contain {self.store.key} from {self.store.checkpoint.path}"
            )
            raise self._abort(ChatError(problem))
        raise self.restart(*keys)

    def restart(self, *resent_keys: str) -> Exception:
        """Start the row again without the steps of `resent_keys`. Return an error for their subscribers."""
        self.run_write(partial(self.store.remove_steps, resent_keys))
        return self._abort(self.save_error)

    def run_write(self, write: Callable[[], None]) -> None:
        """A failed write stops the batch when this row ends."""
        try:
            write()
        except Exception as error:
            self.save_error = self.save_error or error

    def finish(self, value: object, error: Exception | None) -> None:
        """Store a row that succeeded. A failed one keeps only what led to a tool's result."""
        self.is_open = False
        if self.abort_error or (error and (not self._masked_runs or self.store.list_finished_call_ids())):
            return
        try:
            if error or not self._is_value_unchanged(value):
                self.require_exact_replay()
            self._save(value)
        except Exception as failure:
            if failure is not self.abort_error:
                self.save_error = self.save_error or failure

    def _is_value_unchanged(self, value: object) -> bool:
        line = self._masked_runs and self.store.get_line(self._get_value_key())
        return not line or line.value == self._digest_value(value)

    def _save(self, value: object) -> None:
        store, keys = self.store, {*self._replayed, *self._live_keys}
        is_empty = value is None or (isinstance(value, str | list) and not value)
        if (isinstance(value, ChatResponse) and value.metadata.run_id is None) or not (is_empty or keys):
            raise ConfigurationError(
                f"The checkpoint cannot store row {self._row_index}, so a second run would pay for it again. "
                "fn must return a model's stream, or reactivex.empty() to skip a row. "
                "Wrap a ChatModel of your own as fallback(model)"
            )
        for end_run in list(self.unfinished_runs.values()):
            end_run()
        store.flush()
        if store.maskers and any(
            line and line.run and line.run.is_masked for line in map(store.get_line, keys)
        ):
            store.write_lines([Line(store.key, self._get_value_key(), value=self._digest_value(value))])

    def _get_value_key(self) -> str:
        return create_key(sorted(filter(self.store.get_line, {*self._replayed, *self._live_keys})))

    def _digest_value(self, value: object) -> str:
        return create_key(self.store.salt, digest_object(value, ignored_types=(ChatResponseMetadata,)))

    def _abort(self, error: Exception | None) -> Exception:
        if not self.abort_error:
            self.abort_error = error or ChatError(f"Row {self._row_index} is starting again")
            self.must_restart = error is None
            self._on_abort()
        return self.abort_error
