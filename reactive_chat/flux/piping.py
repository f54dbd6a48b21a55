"""How `pipe` applies an operator. RxPY's know nothing of demand, context or kind."""

from collections.abc import Callable
from functools import partial
from typing import Any

import reactivex
from reactivex import ConnectableObservable, Observable, abc
from reactivex import operators as ops
from reactivex.subject import Subject

from reactive_chat._internal.compat.rxpy import (
    OperatorCall,
    describe_operator,
    get_composed_operators,
    get_parameter_names,
)
from reactive_chat.flux.flux import Flux, with_kind
from reactive_chat.flux.kind import FLATTENING_OPERATORS, StreamKind, get_result_kind, infer_kind
from reactive_chat.flux.operators.lookup import find_operator
from reactive_chat.flux.stock_operators import SUBSTITUTES, confirm_emitted_items
from reactive_chat.flux.sync_functions import (
    check_sync_function,
    create_async_error,
    is_async_function,
    require_sync,
)

_MAPPING_OPERATORS = frozenset("map map_indexed starmap starmap_indexed".split())
# The parameters of RxPY's operators, by what they accept.
_STREAM_PARAMETERS = frozenset(
    "first_timeout handler other others right_source sampler second sources".split()
)
_PREDICATE_PARAMETERS = frozenset("condition predicate predicate_indexed".split())
_CALLBACK_PARAMETERS = frozenset(
    """action after_next after_terminate duration_mapper element_mapper handler key_mapper on_completed
    on_dispose on_error on_next on_subscribe on_terminate second throttle_duration_mapper
    timeout_duration_mapper""".split()
)
_VALUE_PARAMETERS = frozenset("args default_value initial_value seed value".split())


class _CoroutineFlux(Flux[Any]):
    """The result of `map` with an async function. Only an operator that can await its items may subscribe."""

    def __init__(self, coroutines: Flux[Any], operator_name: str) -> None:
        def refuse_subscription(*_: object) -> None:
            raise create_async_error(f"The mapper of {operator_name}")

        super().__init__(refuse_subscription)
        self.coroutines, self._kind = coroutines, coroutines._kind


def allow_coroutines[T](source: Observable[T]) -> Observable[T]:
    """`source`, for an operator whose function may await the items."""
    return source.coroutines if isinstance(source, _CoroutineFlux) else source


def apply_operator(operator: Callable[[Any], Any], source: Flux[Any]) -> Any:
    if (call := describe_operator(operator)) is None:
        return adopt_result(operator(source))
    name, args, kwargs = call
    if name in _MAPPING_OPERATORS and (type(source) is _CoroutineFlux or any(map(is_async_function, args))):
        # Through a plain function, since RxPY builds one mapping operator from another.
        operator = getattr(ops, name)(args[0] and (lambda *item: args[0](*item)))
        return _CoroutineFlux(Flux.wrap(allow_coroutines(source)).pipe(operator), name)
    if name == "group_by":  # RxPY specifies that a late subscriber misses a group's items, unlike ours.
        return adopt_result(operator(reactivex.defer(lambda _: source)))
    if name in ("delay", "delay_with_mapper"):  # RxPY specifies that an error discards the delayed items.
        kwargs = {**kwargs, "delay_error": False}
    if replacement := find_operator(name):
        operator = replacement(*args, **kwargs)
    elif name in ("publish", "share") and not any(args):
        published = _create_connectable(source, Subject(), Subject)
        return published.ref_count() if name == "share" else published
    elif name == "ref_count" and isinstance(source, ConnectableObservable):
        return source.ref_count()
    elif name == "flat_map_latest":
        return source.map(*args).switch_latest()
    elif name != "map" and (parts := get_composed_operators(operator)):
        return source.pipe(*parts)
    elif name not in _MAPPING_OPERATORS:
        operator = _adapt_stock_operator(operator, call)
    kind = get_result_kind(name, source._kind)
    if name in FLATTENING_OPERATORS and not replacement:
        source = with_kind(Flux.wrap(allow_coroutines(source)), StreamKind.UNKNOWN)
    result = adopt_result(operator(source))
    if name.startswith("take_while"):
        result = Flux(partial(confirm_emitted_items, result))
    if not isinstance(result, Flux) or (replacement and kind is StreamKind.UNKNOWN):
        return result
    return result if isinstance(result, ConnectableObservable) else with_kind(result, kind)


def adopt_result(result: Any) -> Any:
    """An operator's result as a `Flux`. Its items stay on the thread on which that operator emits them."""
    if type(result) is Observable:
        flux: Flux[Any] = Flux()
        flux._adopted, flux._kind = result, infer_kind(result)
        return flux
    if isinstance(result, list):
        return [adopt_result(item) for item in result]
    if isinstance(result, Flux) or not isinstance(result, Observable):
        return result
    if isinstance(result, ConnectableObservable):
        return _create_connectable(Flux.wrap(result.source), result.subject)  # type: ignore[arg-type]
    return Flux.wrap(result)


def _create_connectable(source: Flux[Any], subject: abc.SubjectBase[Any], create_subject: Any = None) -> Any:
    from reactive_chat.flux.connectable import ConnectableFlux  # It imports this module, through `Flux`.

    connectable = ConnectableFlux(source, subject, create_subject)
    connectable._kind = source._kind
    return connectable


def _adapt_stock_operator(operator: Callable[[Any], Any], call: OperatorCall) -> Callable[[Any], Any]:
    name, args, kwargs = call
    names = get_parameter_names(name, len(args))
    adapted = [_adapt_argument(name, *pair) for pair in zip(names, args, strict=False)]
    for parameter, value in kwargs.items():
        _adapt_argument(name, parameter, value)
    if substitute := SUBSTITUTES.get(name):
        return partial(substitute, *adapted, **kwargs)
    is_unchanged = all(new is old for new, old in zip(adapted, args, strict=False))
    return operator if is_unchanged else getattr(ops, name)(*adapted, **kwargs)


def _adapt_argument(operator_name: str, parameter: str, value: Any) -> Any:
    """Move a stream to the subscription's executor, and refuse a function whose result needs `await`."""
    if isinstance(value, Observable):
        return Flux.wrap(value) if parameter in _STREAM_PARAMETERS else value
    if not callable(value) or parameter in _VALUE_PARAMETERS:
        return value
    label = f"The {parameter} of {operator_name}"
    if parameter in _PREDICATE_PARAMETERS or parameter == "comparer":
        alternative = "filter_async" if operator_name.startswith("filter") else "map_async"
        if operator_name != "filter":  # Its substitute checks each result without a further call.
            return require_sync(label, value, alternative, is_predicate=True)
        check_sync_function(label, value, alternative)
    elif parameter in _CALLBACK_PARAMETERS:
        is_final = parameter != "on_next" and parameter.startswith(("on_", "action", "after_terminate"))
        value = require_sync(label, value, "on_end" if is_final else "map_async")
        if parameter in _STREAM_PARAMETERS or parameter.endswith("duration_mapper"):
            return partial(_call_and_wrap, value)
    else:
        check_sync_function(label, value)
    return value


def _call_and_wrap(function: Callable[..., Any], *args: object) -> Any:
    result = function(*args)
    return Flux.wrap(result) if isinstance(result, Observable) else result
