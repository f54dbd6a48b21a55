"""`rate_limited`: limits on request rate, token rate and concurrency."""

from functools import partial
from threading import Lock
from typing import Unpack

from reactivex import abc
from reactivex.disposable import Disposable

from reactive_chat._internal.ids import generate_id
from reactive_chat._internal.validation import check_count
from reactive_chat.domain.errors import ChatError, ConfigurationError
from reactive_chat.domain.meter import Attempt, Ending, Meter
from reactive_chat.domain.options import Options
from reactive_chat.domain.prompt import PromptLike
from reactive_chat.domain.response import ChatResponse, RateLimit
from reactive_chat.flux import Flux
from reactive_chat.flux.runtime.executors import SerialExecutor, VirtualTimeExecutor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.models.base import ChatModel
from reactive_chat.models.custom import adapt_model
from reactive_chat.models.delegating import DelegatingChatModel
from reactive_chat.resilience.concurrency_limit import ConcurrencyLimit
from reactive_chat.resilience.limiter import WINDOW_SECONDS, Limiter, PermitRequest
from reactive_chat.resilience.shared_limit import Lease, Settings, get_shared_limit
from reactive_chat.stores import RedisStore


def rate_limited(
    model: ChatModel,
    rpm: int | None = None,
    tpm: int | None = None,
    concurrency: int | None = None,
    *,
    store: RedisStore | None = None,
    name: str | None = None,
) -> ChatModel:
    """Queue a model's requests, retries included, so that they stay within limits.

    Requests also wait while the provider has asked for a pause.

    Args:
        model: The model to limit.
        rpm: The maximum number of requests in any 60 seconds.
        tpm: The maximum number of tokens in any 60 seconds. A request counts its prompt's estimate plus
            `max_tokens` until it ends, and then its real usage.
        concurrency: The maximum number of open requests.
        store: A `RedisStore`, through which processes share the limits.
        name: Which limits in `store` to share. By default, the model's `provider:name`.

    Returns:
        A model with the same answers.

    Raises:
        ConfigurationError: If a limit is less than 1, `store` is not a `RedisStore`, or `name` is given
            without `store`.
    """
    for kind, limit in {"rpm": rpm, "tpm": tpm, "concurrency": concurrency}.items():
        check_count(kind, limit, 1, allow_none=True)
    model = adapt_model(model)
    interceptor: Meter
    if store is None:
        if name is not None:
            raise ConfigurationError(f"name={name!r} selects a shared limit, so it needs store=")
        limit_name = generate_id("limit")
        interceptor = RateLimitInterceptor(Limiter(limit_name, rpm, tpm, concurrency))
    elif isinstance(store, RedisStore):
        key = f"{store.prefix}:limit:v1:{name or f'{model.provider}:{model.name}'}"
        limit_name = f"{store.url} {key}"
        interceptor = SharedRateLimitInterceptor((store.url, key, rpm, tpm, concurrency))
    else:
        raise ConfigurationError(f"'store' must be a RedisStore, got {type(store).__name__}")
    permits = ConcurrencyLimit(limit_name, concurrency, store is not None) if concurrency else None
    return _RateLimitedModel(model, interceptor, permits)


class _RateLimitedModel(DelegatingChatModel):
    def __init__(self, model: ChatModel, interceptor: Meter, limit: ConcurrencyLimit | None) -> None:
        super().__init__(model)
        self._interceptor, self._limit = interceptor, limit

    def __repr__(self) -> str:
        return f"rate_limited({self.model!r})"

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        options["meters"] = (*(options.get("meters") or ()), self._interceptor)
        stream = super().stream(prompt, **options)
        return self._limit.prevent_deadlock(stream) if self._limit else stream


class RateLimitInterceptor(Meter):
    """Makes each request wait for a permit from this process's limiter."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        self._permits: dict[str, PermitRequest] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return RateLimitInterceptor, (self._limiter,)

    def before(self, attempt: Attempt) -> Flux[None]:
        tokens = _estimate_tokens(attempt)

        def subscribe(
            observer: abc.ObserverBase[None], scheduler: SubscriptionScheduler
        ) -> abc.DisposableBase:
            # The grant or the disposal, whichever takes it first, is responsible for releasing the permit.
            ownership, executor = Lock(), scheduler.executor

            def on_granted() -> None:
                if ownership.acquire(False):
                    self._permits[attempt.request_id] = permit
                    observer.on_next(None)

            # A grant is queued. If the releasing request ran it, the recursion would be unbounded.
            if isinstance(executor, VirtualTimeExecutor):
                permit = PermitRequest(tokens, executor, partial(executor.call_later, 0, on_granted))
            else:  # Real timers get their own executor, since the subscriber's may be busy.
                permit = PermitRequest(tokens, SerialExecutor(), partial(executor.post, on_granted))
            if rollback := executor.rollback:  # Ctrl-C may arrive before the request owns the permit.
                rollback.cancellations.append(partial(self._limiter.release, permit, tokens))
            if self._limiter.acquire(permit):
                on_granted()
            return Disposable(
                lambda: self._limiter.release(permit, None) if ownership.acquire(False) else None
            )

        return Flux(subscribe)

    def after(self, attempt: Attempt, ending: Ending) -> None:
        permit = self._permits.pop(attempt.request_id)
        self._limiter.release(permit, _count_tokens(ending), _get_pause(ending))


class SharedRateLimitInterceptor(Meter):
    """Makes each request wait for a lease on a limit that processes share."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._leases: dict[str, Lease] = {}
        get_shared_limit(settings)  # Imports the libraries now, not on an event loop. It does not connect.

    def __reduce__(self) -> tuple[object, ...]:
        return SharedRateLimitInterceptor, (self._settings,)

    async def before(self, attempt: Attempt) -> None:
        lease = await get_shared_limit(self._settings).acquire(_estimate_tokens(attempt))
        self._leases[attempt.request_id] = lease

    async def after(self, attempt: Attempt, ending: Ending) -> None:
        lease = self._leases.pop(attempt.request_id)
        await get_shared_limit(self._settings).release(lease, _count_tokens(ending), _get_pause(ending))


def _estimate_tokens(attempt: Attempt) -> int:
    options = attempt.prompt.options
    return attempt.prompt_estimate + (options.max_tokens or 0) * (options.n or 1)


def _count_tokens(ending: Ending) -> int:
    usage = ending.usage
    return usage.total_tokens or (usage.prompt_tokens or 0) + (usage.completion_tokens or 0)


def _get_pause(ending: Ending) -> float:
    """The seconds for which the provider asks all requests to wait."""
    retry_after = ending.error.retry_after if isinstance(ending.error, ChatError) else None
    limit = ending.response.metadata.rate_limit or RateLimit()
    resets = (limit.requests_remaining, limit.requests_reset), (limit.tokens_remaining, limit.tokens_reset)
    until_reset = max((reset or 0.0 for remaining, reset in resets if remaining == 0), default=0.0)
    return min(retry_after or until_reset, WINDOW_SECONDS)
