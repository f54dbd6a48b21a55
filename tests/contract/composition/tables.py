"""The parts of a stack. Every test module draws from these tables, so a new part needs one line here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import reactivex
from reactivex import operators as ops
from reactivex.scheduler import ThreadPoolScheduler

from reactive_chat import (
    ChatModel,
    DelegatingChatModel,
    Flux,
    advisors,
    cached,
    fallback,
    hedge,
    rate_limited,
)
from reactive_chat import operators as chat
from reactive_chat.gui import on_qt
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel, record
from reactive_chat.web import ag_ui_response, ai_sdk_response
from tests.contract.composition import consumers
from tests.contract.composition.backends import SECRET
from tests.contract.composition.web_consumer import consume_with_response

THREAD_POOL = ThreadPoolScheduler(8)
BACKUP_MODEL = FakeChatModel("The backup model must not answer.", name="backup")


@dataclass(frozen=True)
class Component:
    """A wrapper or boundary that must be transparent.

    Attributes:
        apply: Takes the model, stream or advisor list, and the `Resources`. Returns the replacement.
        position: "model", "advisors", "chunks", "text" or "gui".
        has_backup: It calls a second model when a buffered request fails.
        uses_prompt_schema: It is documented to receive an output schema in the prompt.
        merges_items: It changes the item count, and so the meaning of `take`.
        buffers_answer: It emits nothing until the run has completed.
        changes_thread: Downstream operators run on another thread.
        is_slow: It needs an external program or the `test-slow` extra, so its tests are marked slow.
    """

    apply: Callable
    position: str = "model"
    has_backup: bool = False
    uses_prompt_schema: bool = False
    merges_items: bool = False
    buffers_answer: bool = False
    changes_thread: bool = False
    is_slow: bool = False


class CustomModel(ChatModel):
    """A user's model that delegates to another one."""

    def __init__(self, model):
        self.model, self.provider, self.name = model, model.provider, model.name

    def identity(self):
        return ["custom", self.model.identity()]

    def stream(self, prompt, **options):
        return self.model.stream(prompt, **options)


class MeteredCustomModel(CustomModel):
    calls_meters = True


WRAPPERS = {
    "fallback": Component(lambda model, _: fallback(model, BACKUP_MODEL), has_backup=True),
    "hedge": Component(lambda model, _: hedge(model, BACKUP_MODEL, after=3600), has_backup=True),
    "rpm_limit": Component(lambda model, _: rate_limited(model, rpm=1000)),
    "tpm_limit": Component(lambda model, _: rate_limited(model, tpm=10**7)),
    "concurrency_limit": Component(lambda model, _: rate_limited(model, concurrency=1)),
    "redis_limit": Component(
        lambda model, resources: rate_limited(model, 1000, 10**7, 1, store=resources.create_redis_store()),
        is_slow=True,
    ),
    "cached": Component(lambda model, _: cached(model, InProcessStore())),
    "cached_file": Component(lambda model, resources: cached(model, resources.create_path())),
    "record": Component(lambda model, resources: record(model, resources.create_path())),
    "custom": Component(lambda model, _: CustomModel(model), uses_prompt_schema=True),
    "delegating": Component(lambda model, _: DelegatingChatModel(model)),
    "metered_custom": Component(lambda model, _: MeteredCustomModel(model)),
}


async def return_item(item):
    return item


# Each operator is tested on chunks, on text, and inside an advisor.
OPERATORS = {
    "share": Component(lambda flux, _: flux.pipe(ops.share())),
    "share_method": Component(lambda flux, _: flux.share()),
    "observe_on": Component(lambda flux, _: flux.pipe(ops.observe_on(THREAD_POOL)), changes_thread=True),
    "observe_on_method": Component(lambda flux, _: flux.observe_on(THREAD_POOL), changes_thread=True),
    "subscribe_on": Component(lambda flux, _: flux.pipe(ops.subscribe_on(THREAD_POOL)), changes_thread=True),
    "subscribe_on_method": Component(lambda flux, _: flux.subscribe_on(THREAD_POOL), changes_thread=True),
    "map_async": Component(lambda flux, _: flux.pipe(chat.map_async(return_item))),
    "coalesce": Component(lambda flux, _: flux.pipe(chat.coalesce(0.005)), merges_items=True),
}

# These do not depend on the type of their items, so they are tested on chunks only.
GENERIC_OPERATORS = {
    "flat_map": lambda flux, _: flux.flat_map(Flux.just),
    "concat_map": lambda flux, _: flux.concat_map(reactivex.just),
    "inner_flat_map": lambda flux, _: Flux.just(flux).flat_map(lambda inner: inner),
    "inner_sequential": lambda flux, _: Flux.just(reactivex.empty().delay(0.002), flux).flat_map_sequential(
        lambda inner: inner
    ),
    "merge": lambda flux, _: flux.merge(Flux.just()).switch_if_empty(Flux.just()),
    "filter_async": lambda flux, _: flux.filter_async(lambda _: return_item(True)),
    "retry": lambda flux, _: (
        Flux.defer(lambda: flux)
        .retry_with_backoff(2, predicate=lambda _: False)
        .on_error_map(lambda error: error)
    ),
    "zip": lambda flux, _: flux.zip(Flux.from_iterable(range(10**6))).map(lambda pair: pair[0]),
    "window": lambda flux, _: flux.window_with_count(3).concat_map(lambda window: window),
    "group_by": lambda flux, _: flux.group_by(type).flat_map(lambda group: group),
}


def forward_request(request, next):
    return next(request)


async def forward_request_async(request, next):
    return next(request)


async def await_answer(request, next):
    return reactivex.just(await next(request).pipe(chat.aggregate()))


def redact_answer(request, next):
    return next(request).pipe(chat.redact(SECRET))


def create_advisor_boundaries(name, advisor, **traits):
    """Return two boundaries: `advisor` outside the features' advisors, and inside them."""
    return {
        f"{name}@outer": Component(lambda chain, _: [advisor, *chain], "advisors", **traits),
        f"{name}@inner": Component(lambda chain, _: [*chain, advisor], "advisors", **traits),
    }


def create_operator_boundaries(name, operator):
    def add_advisor(chain, resources):
        return [*chain, lambda request, next: operator.apply(next(request), resources)]

    return {
        f"{name}@chunks": replace(operator, position="chunks"),
        f"{name}@text": replace(operator, position="text"),
        f"{name}@advisor": replace(operator, position="advisors", apply=add_advisor),
    }


BOUNDARIES = {
    **{key: value for item in OPERATORS.items() for key, value in create_operator_boundaries(*item).items()},
    **create_advisor_boundaries("advisor", forward_request),
    **create_advisor_boundaries("async_advisor", forward_request_async),
    **create_advisor_boundaries("awaiting_advisor", await_answer, buffers_answer=True),
    # Only on chunks: its result is of unknown kind, so text could not be reduced.
    "create@chunks": Component(lambda flux, _: Flux.create(lambda sink: sink.subscribe_to(flux)), "chunks"),
    **{f"{name}@chunks": Component(operator, "chunks") for name, operator in GENERIC_OPERATORS.items()},
    "on_backpressure_buffer@chunks": Component(
        lambda flux, _: flux.on_backpressure_buffer(10_000), "chunks", changes_thread=True
    ),
    "on_qt": Component(lambda flux, resources: flux.pipe(on_qt(resources.qt_widget)), "gui", is_slow=True),
}

COMPONENTS = WRAPPERS | BOUNDARIES

# Each function configures a `harness.Run`. They apply in this order, so earlier advisors are outermost.
FEATURES = {
    "telemetry": lambda run: run.advisors.append(advisors.telemetry(tracer_provider=run.tracer_provider)),
    "meter": lambda run: run.add_meter(),
    "budget": lambda run: run.add_budget(),
    "memory": lambda run: run.advisors.append(advisors.memory(run.store)),
    "tools": lambda run: run.add_tool(),
    "streaming_tool": lambda run: run.add_tool(is_streaming=True),
    "approval": lambda run: run.add_tool(needs_approval=True),
    "required_tool": lambda run: (run.add_tool(), run.model_options.update(tool_choice="required")),
    "typed_output": lambda run: run.request_options.update(output_mode="auto"),
    "prompted_output": lambda run: run.request_options.update(output_mode="prompt"),
    "redact_advisor": lambda run: run.advisors.append(redact_answer),
    "redact": lambda run: run.chunk_operators.append(chat.redact(SECRET)),
    "on_end": lambda run: run.chunk_operators.append(run.create_on_end("chunks")),
    "on_end_text": lambda run: run.text_operators.append(run.create_on_end("text")),
}
STREAM_FEATURES = {"redact", "on_end", "on_end_text"}


@dataclass(frozen=True)
class Consumer:
    """`endings` are those that it supports besides completion and error."""

    consume: Callable
    endings: tuple[str, ...] = ()
    is_streaming: bool = True


OPERATOR_ENDINGS = ("take", "take_while", "stop_at", "stop_when", "stop_when_event")
CONSUMERS = {
    "for": Consumer(consumers.consume_with_for, (*OPERATOR_ENDINGS, "break")),
    "async_for": Consumer(consumers.consume_with_async_for, (*OPERATOR_ENDINGS, "break", "cancel")),
    "run": Consumer(consumers.consume_with_run, OPERATOR_ENDINGS),
    "await": Consumer(consumers.consume_with_await, (*OPERATOR_ENDINGS, "cancel")),
    "subscribe": Consumer(consumers.consume_with_subscribe, (*OPERATOR_ENDINGS, "dispose")),
    "async_subscribe": Consumer(
        partial(consumers.consume_with_subscribe, is_async=True), (*OPERATOR_ENDINGS, "dispose")
    ),
    "call": Consumer(consumers.consume_with_call, is_streaming=False),
    "acall": Consumer(consumers.consume_with_acall, ("cancel",), is_streaming=False),
    "batch": Consumer(consumers.consume_with_batch, ("stop_at",)),
    "ai_sdk": Consumer(partial(consume_with_response, ai_sdk_response), OPERATOR_ENDINGS),
    "ag_ui": Consumer(partial(consume_with_response, ag_ui_response), OPERATOR_ENDINGS),
}

# Each function configures a `harness.Run`. The script of `error` and `stop_at` is in `Run.get_reply_steps`.
ENDINGS = {
    "completion": lambda run: None,
    "error": lambda run: None,
    "break": lambda run: run.end_in_consumer(),
    "dispose": lambda run: run.end_in_consumer(),
    "cancel": lambda run: run.end_in_consumer(),
    "take": lambda run: run.final_operators.append(ops.take(run.script.take_count)),
    "take_while": lambda run: run.end_with_take_while(),
    "stop_at": lambda run: run.end_with_stop_string(),
    "stop_when": lambda run: run.end_with_subject(),
    "stop_when_event": lambda run: run.end_with_event(),
}
EARLY_ENDINGS = tuple(name for name in ENDINGS if name not in ("completion", "error"))
