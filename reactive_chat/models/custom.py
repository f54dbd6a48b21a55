"""Adapts a user's model to the stream contract: ids, meters and the closing chunks."""

from collections.abc import Mapping
from typing import Any, cast

import msgspec
from msgspec.structs import replace
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat.domain.errors import ConfigurationError, InvalidDataError
from reactive_chat.domain.meter import RequestProgress
from reactive_chat.domain.options import Options
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.context_keys import METERS
from reactive_chat.execution.exchange import Exchange
from reactive_chat.execution.inherited_meters import suspend_meters
from reactive_chat.execution.passthrough_assembler import PassthroughAssembler
from reactive_chat.flux import Flux
from reactive_chat.flux.context import EVENT_LISTENERS, ambient_context
from reactive_chat.flux.retraction import RETRACTION_CHECKS, can_retract
from reactive_chat.models.base import ChatModel
from reactive_chat.models.custom_scope import CustomScope
from reactive_chat.models.request_model import RequestModel


def adapt_model(model: ChatModel) -> ChatModel:
    """Return `model`, wrapped if necessary so that it satisfies the stream contract."""
    if not hasattr(model, "stream"):
        raise ConfigurationError(f"Expected a model, such as chat_model('provider:model'), got {model!r}")
    return model if getattr(model, "calls_meters", False) else _CustomModel(model)


class _CustomModel(RequestModel):
    assembler = PassthroughAssembler

    def __init__(self, model: ChatModel) -> None:
        self._model, self._scope = model, CustomScope(model)
        name = getattr(model, "name", "") or type(model).__name__
        provider = getattr(model, "provider", "custom")
        super().__init__(provider, name, frozenset(Options.__annotations__), retries=0, options={})
        if isinstance(model, ChatModel):
            self.default_options = model.default_options

    def __repr__(self) -> str:
        return repr(self._model)

    def identity(self) -> object:
        return self._model.identity() if isinstance(self._model, ChatModel) else super().identity()

    def get_cache_scope(self) -> list[object]:
        get_scope = getattr(type(self._model), "get_cache_scope", ChatModel.get_cache_scope)
        if get_scope is not ChatModel.get_cache_scope:
            return get_scope(self._model)
        return self._scope.read_scope()

    def enforces(self, schema: Mapping[str, Any], *, with_tools: bool) -> bool:
        """A user's model may ignore the option, but it does read the prompt."""
        return False

    def perform(self, exchange: Exchange) -> None:
        sink, out = exchange.sink, cast(PassthroughAssembler, exchange.out)
        upstream, first_request_id = SingleAssignmentDisposable(), out.metadata.request_id
        buffering_requests: list[RequestProgress] = []
        end_request = self._scope.begin_request()

        def on_next(chunk: ChatResponse) -> None:
            if sink.is_closed:
                return None
            try:
                if not isinstance(chunk, ChatResponse):
                    type_name = type(chunk).__name__
                    raise InvalidDataError(f"Model {self.name!r} must emit ChatResponse, got {type_name}")
                out.forward_chunk(chunk)
            except Exception as error:
                return on_error(error)
            exchange.flush()

        def on_completed() -> None:
            if not sink.is_closed:
                end_request()
                exchange.finish()
                sink.on_completed()

        def on_error(error: Exception) -> None:
            dispose_upstream()
            sink.on_error(error)

        def dispose_upstream() -> None:
            upstream.dispose()
            end_request()
            if buffering_requests and not out.has_content:  # Its content is billed, so `partial` includes it.
                out.forward_chunk(replace(buffering_requests.pop().snapshot(), messages=()))

        def on_inner_request(request: RequestProgress) -> None:
            buffering_requests[:] = [request] * request.has_content
            if request.has_content and out.metadata.request_id == first_request_id:
                sink.downstream.context.publish_event(_ProgressWithContent(out))

        def can_retract_inner(request_id: str | None) -> bool:
            """Downstream consumers know the inner request by this one's id."""
            return out.can_retract(request_id) and can_retract(
                sink.downstream.context, out.metadata.request_id
            )

        # This request is metered and published here, so the requests of inner models must not be.
        prompt = replace(exchange.prompt, options=replace(exchange.prompt.options, meters=None))
        context = suspend_meters(sink.scheduler.context.put(METERS, ()), exchange.prompt.options.meters or ())
        try:
            with ambient_context.set(context.select_inherited()):
                stream = self._model.stream(prompt)
        except Exception as error:
            return on_error(error)
        out.billable = True
        context = context.put(EVENT_LISTENERS, (on_inner_request,))
        scheduler = sink.downstream.with_context(context.put(RETRACTION_CHECKS, (can_retract_inner,)))
        sink.on_dispose(dispose_upstream)
        callbacks = on_next, on_error, on_completed
        with ambient_context.set(context.select_inherited()):
            upstream.disposable = Flux.wrap(stream).subscribe(*callbacks, scheduler=scheduler)


class _ProgressWithContent(msgspec.Struct):
    """Delegates to a custom model's request, once an inner model has content that it is still buffering."""

    _request: RequestProgress
    has_content = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)
