"""`fallback` and `hedge`: several models, of which exactly one answers."""

from collections.abc import Iterable, Sequence
from typing import Unpack, get_args

from reactivex import abc

from reactive_chat._internal.validation import check_count, check_seconds
from reactive_chat.domain import errors
from reactive_chat.domain.errors import (
    ConfigurationError,
)
from reactive_chat.domain.options import Options
from reactive_chat.domain.prefix import has_prefix
from reactive_chat.domain.prompt import Prompt, PromptLike
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.execution import context_keys
from reactive_chat.execution.dry_run import get_dry_run
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.models.base import ChatModel
from reactive_chat.models.delegating import DelegatingChatModel
from reactive_chat.operators._base import ChunkObserver
from reactive_chat.resilience.failover_estimate import estimate_failover
from reactive_chat.resilience.failover_run import FailoverPolicy, FailoverRun, Member, Recovery
from reactive_chat.resilience.recovering_run import RecoveringRun


def fallback(
    *models: ChatModel,
    on_finish: str | Iterable[str] = (),
    failures: int = 3,
    cool_down: float = 30.0,
    recovery: Recovery | None = None,
) -> ChatModel:
    """Try each model in order, until one answers.

    Once content has been emitted, no other model is tried unless `recovery` is set. A buffered request, as
    under `call()`, emits nothing before it succeeds.

    Args:
        *models: The models, in order of preference.
        on_finish: Finish reasons that count as a failure, except for the last model.
        failures: After this many consecutive failures, a model is tried last.
        cool_down: For how many seconds it is tried last.
        recovery: What follows an error after content. "restart" emits a chunk with `is_reset`, and then the
            next model's whole answer. "continue" has the next model complete the text if it accepts an
            assistant prefix, and restarts otherwise. A consumer that cannot discard what it has emitted,
            such as `extract_text()`, gets the error instead of a restart.

    Returns:
        A model. If every member fails, its stream ends with `AllModelsFailedError`.

    Raises:
        ConfigurationError: If no model is given, or an argument is invalid.
    """
    reasons = frozenset([on_finish] if isinstance(on_finish, str) else on_finish)
    for reason in reasons - set(FinishReason):
        raise errors.build_unknown_name_error("finish reason", reason, map(str, FinishReason))
    check_count("failures", failures, 1)
    check_seconds("cool_down", cool_down)
    if recovery is not None and recovery not in (names := get_args(Recovery.__value__)):
        raise errors.build_unknown_name_error("recovery", str(recovery), names)
    return _FailoverModel("fallback", models, FailoverPolicy(None, reasons, failures, cool_down, recovery))


def hedge(*models: ChatModel, after: float) -> ChatModel:
    """Start the next model when the running ones have sent no content for `after` seconds, or one has failed.

    The first model to send content answers, and the other requests are cancelled.

    Args:
        *models: The models, in the order in which they start.
        after: Seconds to wait for content before the next model starts.

    Returns:
        A model. If every member fails, its stream ends with `AllModelsFailedError`.

    Raises:
        ConfigurationError: If no model is given, or `after` is negative.
    """
    check_seconds("after", after)
    return _FailoverModel("hedge", models, FailoverPolicy(after))


class _FailoverModel(DelegatingChatModel):
    """Its `default_options` are those of its first member. Each member applies its own."""

    def __init__(self, kind: str, models: Sequence[ChatModel], policy: FailoverPolicy) -> None:
        if not models:
            raise ConfigurationError(f"{kind} needs at least one model")
        super().__init__(models[0])
        self.members, self.policy = [Member(model) for model in models], policy
        self.provider, self.name = kind, ",".join(member.model.name for member in self.members)

    def __repr__(self) -> str:
        return f"{self.provider}({', '.join(repr(member.model) for member in self.members)})"

    def identity(self) -> object:
        return [self.provider, sorted(self.policy.on_finish), [m.model.identity() for m in self.members]]

    def get_cache_scope(self) -> list[object]:
        return [item for member in self.members for item in (*member.model.get_cache_scope(), None)]

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        request = Prompt.of(prompt, **options)
        # With a prefix, the output belongs to an enclosing fallback's answer, which does the recovery.
        run_class = RecoveringRun if self.policy.recovery and not has_prefix(request) else FailoverRun

        def start(observer: ChunkObserver, scheduler: SubscriptionScheduler) -> abc.DisposableBase:
            if dry_run := get_dry_run(scheduler.context):
                return estimate_failover(self.members, self.policy, request, dry_run, observer, scheduler)
            return run_class(self.members, self.policy, request, observer, scheduler)

        return context_keys.create_run(self.identity, request, start, stream=self.stream, model=self)
