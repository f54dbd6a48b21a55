"""Records a model's runs to a file, and replays them without a provider."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from hashlib import sha256
from math import inf
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import Unpack

import msgspec
from msgspec.structs import replace
from reactivex import abc

from reactive_chat.domain.errors import ChatError, ConfigurationError, TruncatedStreamError
from reactive_chat.domain.failure import Failure
from reactive_chat.domain.meter import Status
from reactive_chat.domain.options import ChatOptions, Options
from reactive_chat.domain.prompt import Prompt, PromptLike
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.dry_run import get_dry_run
from reactive_chat.execution.exchange import Exchange
from reactive_chat.execution.passthrough_assembler import PassthroughAssembler
from reactive_chat.flux import Flux
from reactive_chat.flux.finalizer import Finalizer
from reactive_chat.flux.flux import defer_stream
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.models.base import ChatModel
from reactive_chat.models.delegating import DelegatingChatModel
from reactive_chat.models.request_model import RequestModel
from reactive_chat.testing.playback import Playback, ScriptEvent
from reactive_chat.testing.recording_file import (
    FORMAT,
    VERSION,
    Request,
    Run,
    append_run,
    check_recording,
    read_runs,
)

_EXCERPT_LENGTH = 300
_MIN_SECRET_LENGTH = 8
_lock = Lock()


def record(model: ChatModel, path: str | PathLike[str]) -> ChatModel:
    """Record a model's runs, for `replay`.

    Args:
        model: The model to record.
        path: The file to which each run is appended when it ends.

    Returns:
        A model that delegates to `model`.

    Raises:
        InvalidDataError: If `path` exists and is not a recording.
    """
    return _Recorder(model, Path(path).expanduser().absolute())


def replay(path: str | PathLike[str], speed: float | None = None) -> ChatModel:
    """Create a model that replays a recording.

    Args:
        path: A file that `record` wrote.
        speed: The playback speed, where 1 is real time. By default there are no delays.

    Returns:
        A model. Its stream fails with `ConfigurationError` for a prompt that was not recorded.

    Raises:
        ConfigurationError: If `speed` is not positive.
        InvalidDataError: If `path` is not a recording.
    """
    if speed is not None and not (isinstance(speed, int | float) and speed > 0):
        raise ConfigurationError(f"'speed' must be a positive number or None, got {speed!r}")
    return _Replay(Path(path).expanduser(), speed or inf)


class _Recorder(DelegatingChatModel):
    def __init__(self, model: ChatModel, path: Path) -> None:
        check_recording(path)
        super().__init__(model)
        self._path = path

    def __repr__(self) -> str:
        return f"record({self.model!r}, {str(self._path)!r})"

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        request = Prompt.of(prompt, **options)
        source = self.model.stream(request)

        def subscribe(
            observer: abc.ObserverBase[ChatResponse], scheduler: SubscriptionScheduler
        ) -> abc.DisposableBase:
            get_time, chunks = scheduler.executor.get_time, list[tuple[float, ChatResponse]]()
            start_time = get_time()

            def on_next(chunk: ChatResponse) -> None:
                chunks.append((round(get_time() - start_time, 6), chunk.to_serializable()))
                observer.on_next(chunk)

            def save_run(error: Exception | None, is_disposed: bool) -> None:
                seconds = round(get_time() - start_time, 6)
                if not chunks and isinstance(error, ChatError) and error.partial:  # The run was buffered.
                    chunks.append((seconds, error.partial))
                is_cancelled = is_disposed and not any(chunk.is_finishing for _, chunk in chunks[-2:])
                status = Status.ERROR if error else Status.CANCELLED if is_cancelled else Status.COMPLETED
                failure = Failure.from_exception(error, self._get_secrets(request)) if error else None
                header = FORMAT, VERSION, self.provider, self.name, Request.from_prompt(request)
                append_run(self._path, Run(*header, tuple(chunks), status, seconds, failure))

            finalizer = Finalizer(observer, scheduler, save_run)
            callbacks = on_next, finalizer.terminate, finalizer.terminate
            finalizer.upstream.disposable = source.subscribe(*callbacks, scheduler=scheduler)
            return finalizer

        return defer_stream(lambda context: source if get_dry_run(context) else Flux(subscribe))

    def _get_secrets(self, prompt: Prompt) -> list[str]:
        """Return the header values that an error message might echo."""
        headers = prompt.options.over(self.default_options).extra_headers or {}
        return [word for word in " ".join(headers.values()).split() if len(word) >= _MIN_SECRET_LENGTH]


class _Replay(ChatModel):
    calls_meters = True

    def __init__(self, path: Path, speed: float) -> None:
        runs = read_runs(path)
        self.path, self.speed = path, speed
        self.provider, self.name = (runs[0].provider, runs[0].model) if runs else ("replay", path.stem)
        self._digest = sha256(msgspec.json.encode(runs)).hexdigest()
        self._play_counts = Counter[bytes]()
        self._runs: dict[bytes, list[Run]] = {}
        for run in runs:
            self._runs.setdefault(run.request.compute_key(), []).append(run)
        # Prefer runs that terminated to cancelled ones, since the subscriber can cancel them again.
        for key, matches in self._runs.items():
            self._runs[key] = [run for run in matches if run.status is not Status.CANCELLED] or matches

    def __repr__(self) -> str:
        return f"replay({str(self.path)!r})"

    def identity(self) -> object:
        return ["replay", self._digest]

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        # The key is computed now, because a meter may lower max_tokens later.
        request = Prompt.of(prompt, **options)
        key = Request.from_prompt(request).compute_key()
        matches = self._runs.get(key)
        provider, name = (matches[0].provider, matches[0].model) if matches else (self.provider, self.name)
        return _PromptReplay(self, key, provider, name).stream(request)

    def has_runs(self, key: bytes) -> bool:
        return key in self._runs

    def get_next_run(self, key: bytes) -> Run:
        if not (matches := self._runs.get(key)):
            nearest = self._describe_nearest(key)
            raise ConfigurationError(f"This prompt was not recorded in {self.path}.{nearest}")
        with _lock:
            self._play_counts[key] += 1
            return matches[min(self._play_counts[key], len(matches)) - 1]

    def _describe_nearest(self, key: bytes) -> str:
        if not self._runs:
            return " The file has no runs."
        requested, recorded = key.decode(), [other.decode() for other in self._runs]
        prefix_length = max(_get_common_prefix_length(requested, other) for other in recorded)
        # Only the region of the first difference is compared and shown, as prompts can be very long.
        start = max(0, prefix_length - _EXCERPT_LENGTH // 2)
        window = slice(start, start + _EXCERPT_LENGTH)
        excerpts = [other[window] for other in recorded if other.startswith(requested[:start])]
        nearest = get_close_matches(requested[window], excerpts, n=1, cutoff=0)[0]
        return f"\n  request: {requested[window]}\n  nearest: {nearest}\n"


def _get_common_prefix_length(text: str, other: str) -> int:
    return bisect(range(len(text)), False, key=lambda last: not other.startswith(text[: last + 1]))


class _PromptReplay(RequestModel):
    """Replays the runs that were recorded for one prompt."""

    assembler = PassthroughAssembler  # A reset begins another request.

    def __init__(self, recording: _Replay, key: bytes, provider: str, name: str) -> None:
        super().__init__(provider, name, frozenset(Options.__annotations__), 0, {})
        self._recording, self._key = recording, key

    def identity(self) -> object:
        return self._recording.identity()

    def accepts_prefix(self, options: ChatOptions) -> bool:
        return self._recording.has_runs(self._key)

    def perform(self, exchange: Exchange) -> None:
        Playback(exchange, self._generate_events(exchange))

    def _generate_events(self, exchange: Exchange) -> Iterator[ScriptEvent]:
        run, speed = self._recording.get_next_run(self._key), self._recording.speed
        out, now = exchange.out, 0.0
        for seconds, chunk in run.chunks:
            yield (seconds - now) / speed
            now = seconds
            if chunk.metadata.rate_limit != out.metadata.rate_limit:
                out.metadata = replace(out.metadata, rate_limit=chunk.metadata.rate_limit)
            yield chunk
        if run.status is not Status.COMPLETED:
            yield (run.seconds - now) / speed
            truncation = TruncatedStreamError("The recorded run was stopped before its end", retryable=False)
            raise run.failure.to_exception() if run.failure else truncation
