"""`cached`: a response cache, keyed by content."""

import asyncio
from collections.abc import Callable
from functools import partial
from math import inf
from os import PathLike
from typing import Any, Unpack

from reactivex import abc

from reactive_chat._internal.validation import check_timeout, check_type
from reactive_chat.domain.options import Options, Timeouts
from reactive_chat.domain.prompt import Prompt, PromptLike
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.content_key import digest_parts, digest_request
from reactive_chat.execution.context_keys import ANSWER_CHECK, HAS_RUN_TOOLS, RUN_CACHES, StartRun
from reactive_chat.execution.dry_run import DRY_RUN, DryRun, RequestGroup, get_dry_run
from reactive_chat.execution.replay import StoredRun, replay_run
from reactive_chat.flux import Flux
from reactive_chat.flux.flux import map_scheduler
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.models.base import ChatModel
from reactive_chat.models.delegating import DelegatingChatModel
from reactive_chat.operators._base import ChunkObserver
from reactive_chat.operators._redact import REDACTORS
from reactive_chat.resilience.cache_entry import read_entry, write_entry
from reactive_chat.resilience.cached_chunks import remove_request_data, replay_answer
from reactive_chat.resilience.shared_run import RunSubscriber, SharedRun
from reactive_chat.stores import InProcessStore, ResponseStore, SQLiteStore

_DEFAULT_STORE = InProcessStore()


def cached(
    model: ChatModel, store: ResponseStore | str | PathLike[str] | None = None, ttl: float | None = None
) -> CachedModel:
    """Store a model's complete answers, and replay them for equal requests with equal credentials.

    A hit has `metadata.is_cached` and zero usage, and calls no meter. Concurrent equal requests send one.

    Args:
        model: The model to cache.
        store: A store, or the path of a SQLite file. By default, 128 MiB of memory that the process shares.
        ttl: The maximum age of an answer, in seconds. By default, answers do not expire.

    Returns:
        A model with a `clear_cache()` method.

    Raises:
        ConfigurationError: If `store` is not a store or a path, or `ttl` is not positive.
    """
    check_timeout("ttl", ttl)
    is_path = isinstance(store, str | PathLike) and "://" not in str(store)
    resolved: Any = SQLiteStore(store) if is_path else store  # type: ignore[arg-type]
    check_type("store", resolved, ResponseStore | None, "a store, such as RedisStore(url), or a file path")
    return CachedModel(model, resolved, None if ttl == inf else ttl)


class CachedModel(DelegatingChatModel):
    """It applies where the run starts, in `create_run`, so the key has the prompt that is really sent."""

    def __init__(self, model: ChatModel, store: ResponseStore | None, ttl: float | None) -> None:
        super().__init__(model)
        self._given_store, self._ttl = store, ttl
        location = [getattr(store, name, None) for name in ("path", "url", "prefix", "schema")]
        self._location = repr(location) if any(location) else None
        self._key_prefix = digest_parts(self.identity())[:8].hex()

    def __repr__(self) -> str:
        return f"cached({self.model!r})"

    def clear_cache(self) -> None:
        """Delete this model's answers, for all credentials. Raises `StoreError` if the store fails."""
        self._store.delete_responses(self._key_prefix)

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        def add_cache(scheduler: SubscriptionScheduler) -> SubscriptionScheduler:
            caches = {self._locate_store(): self._start_run, **scheduler.context.get(RUN_CACHES)}
            return scheduler.with_value(RUN_CACHES, caches)

        return map_scheduler(Flux.wrap(super().stream(prompt, **options)), add_cache)

    @property
    def _store(self) -> ResponseStore:
        return self._given_store or _DEFAULT_STORE

    def _locate_store(self) -> object:
        """Equal for two store objects that have the same entries."""
        return self._location or id(self._store)

    def _start_run(
        self,
        model: ChatModel,
        prompt: Prompt,
        start: StartRun,
        observer: ChunkObserver,
        scheduler: SubscriptionScheduler,
    ) -> abc.DisposableBase:
        options, scope = prompt.options, model.get_cache_scope()
        if options.raw:  # A stored answer has no provider events.
            return start(observer, scheduler)
        sink = BufferedSink(observer, scheduler)
        sink.on_dispose(scheduler.executor.register_pending_work())

        async def resolve_scope() -> list[object]:
            async with asyncio.timeout((options.timeouts or Timeouts()).connect):
                return [await item() if callable(item) else item for item in scope]

        def bypass_cache(_: Exception) -> None:
            """The credentials are unavailable. The run reports that, or retries, or falls back."""
            sink.subscribe_to(Flux(start))

        def subscribe(resolved: list[object]) -> None:
            identity = model.identity(), resolved, options.output_mode, scheduler.context.get(HAS_RUN_TOOLS)
            key = self._key_prefix + digest_request(identity, prompt).hex()
            if dry_run := get_dry_run(scheduler.context):
                return self._estimate_run(key, Flux(start), dry_run, sink)
            # The run reads the store too, so that equal requests share a slow read and cannot both miss.
            if not self._store.is_blocking and (answer := self._read_answer(key, scheduler)):
                return replay_answer(answer, sink)
            run_key = self._locate_store(), key, self._ttl, options.timeouts
            connect, save = partial(self._connect, key, Flux(start)), partial(self._save, key, scheduler)
            return RunSubscriber(run_key, bool(options.buffered), connect, save, sink).join_run()

        if any(map(callable, scope)):
            sink.on_dispose(
                scheduler.spawn(resolve_scope(), partial(sink.call_handler, subscribe), bypass_cache)
            )
        else:
            sink.call_handler(subscribe, scope)
        return sink

    def _connect(self, key: str, live: Flux[ChatResponse], run: SharedRun) -> None:
        read = partial(read_entry, self._store, key, self._get_min_stored_at(run.scheduler))
        self._call_store(
            run.scheduler, read, lambda answer: run.start(live, _check_answer(run.scheduler, answer))
        )

    def _estimate_run(
        self, key: str, live: Flux[ChatResponse], dry_run: DryRun, sink: BufferedSink[ChatResponse]
    ) -> None:
        """It is not shared, since a real request would wait for it forever.

        It reads the store on this thread, since a dry run ends right after its first miss.
        """

        def report(request: Any, scheduler: SubscriptionScheduler) -> None:
            dry_run(RequestGroup([request], cache_key=(self._locate_store(), key)), scheduler)

        miss = map_scheduler(live, lambda scheduler: scheduler.with_value(DRY_RUN, report))
        answer = self._read_answer(key, sink.downstream)
        sink.subscribe_to(replay_run(StoredRun([answer]), RuntimeError) if answer else miss)

    def _read_answer(self, key: str, scheduler: SubscriptionScheduler) -> ChatResponse | None:
        return _check_answer(scheduler, read_entry(self._store, key, self._get_min_stored_at(scheduler)))

    def _get_min_stored_at(self, scheduler: SubscriptionScheduler) -> float:
        return scheduler.executor.get_datetime().timestamp() - self._ttl if self._ttl else -inf

    def _save(
        self, key: str, scheduler: SubscriptionScheduler, response: ChatResponse, on_done: Callable[[], None]
    ) -> None:
        # The default store is never written to a file or pickled, so it may hold a secret.
        redactors = scheduler.context.get(REDACTORS) if self._given_store else ()
        has_secret = any(redactor.masker.scrub(response) is not response for redactor in redactors)
        if has_secret or not scheduler.context.get(ANSWER_CHECK)(response):
            return on_done()
        now = scheduler.executor.get_datetime().timestamp()
        write = partial(write_entry, self._store, key, remove_request_data(response), now, self._ttl)
        return self._call_store(scheduler, write, lambda _: on_done())

    def _call_store[T](
        self, scheduler: SubscriptionScheduler, function: Callable[[], T], on_result: Callable[[T], None]
    ) -> None:
        if self._store.is_blocking:
            scheduler.spawn(self._store.run_async(function), on_result, scheduler.executor.fail)
        else:
            on_result(function())


def _check_answer(scheduler: SubscriptionScheduler, answer: ChatResponse | None) -> ChatResponse | None:
    return answer if answer and scheduler.context.get(ANSWER_CHECK)(answer) else None
