"""Private parts of RxPY. `tests/_internal/test_rxpy.py` checks each assumption."""

import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable
from functools import cache
from inspect import Parameter, signature
from typing import Any, NamedTuple

from reactivex import Observable, operators
from reactivex.scheduler.currentthreadscheduler import CurrentThreadSchedulerSingleton
from reactivex.scheduler.eventloop import AsyncIOScheduler
from reactivex.scheduler.trampoline import Trampoline

from reactive_chat._internal.compat.gevent_patches import register_patch_hook

_thread_state: Any = CurrentThreadSchedulerSingleton._local


def _recreate_thread_state() -> None:
    """Give each greenlet its own trampoline, also if RxPY was imported before gevent's patch."""
    global _thread_state

    class ThreadState(threading.local):
        def __init__(self) -> None:
            self.tramp = Trampoline()

    _thread_state = ThreadState()
    CurrentThreadSchedulerSingleton._local = _thread_state


register_patch_hook(_recreate_thread_state)


def is_trampoline_idle() -> bool:
    return _thread_state.tramp._idle  # type: ignore[no-any-return]


def run_on_idle_trampoline(function: Callable[..., object], *args: Any) -> None:
    """Call `function`, on a new trampoline if the thread's own is busy.

    Inside another stream's callback, scheduled work would wait for that callback, which may be waiting
    for this stream. RxPY has no public way to nest trampolines.
    """
    outer = _thread_state.tramp
    if outer._idle:
        function(*args)
        return
    _thread_state.tramp = Trampoline()
    try:
        function(*args)
    finally:
        _thread_state.tramp = outer


def get_scheduler_loop(scheduler: AsyncIOScheduler) -> AbstractEventLoop:
    """RxPY does not expose the loop, on which the subscription's I/O must run."""
    return scheduler._loop


class OperatorCall(NamedTuple):
    """The call of a function in `reactivex.operators` that creates an equivalent operator."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def describe_operator(operator: Any) -> OperatorCall | None:
    """The call that created one of RxPY's operators, or None for any other callable.

    Operators are anonymous closures, and `pipe` must know which of them to replace. An alias appears as
    its target: `tap` as `do_action`, `pluck` as `map`, and `replay` as `multicast` of a `ReplaySubject`.
    """
    if not (getattr(operator, "__module__", None) or "").startswith("reactivex."):
        return None
    variables = read_closure(operator)
    if "fun" in variables:
        name, kwargs = variables["fun"].__name__.rstrip("_"), dict(variables["kwargs"])
        if name == "find_value":
            name = "find_index" if kwargs.pop("yield_index") else "find"
        elif name == "element_at_or_default" and not kwargs.pop("has_default"):
            name = "element_at"
        return OperatorCall(name, variables["args"], kwargs)
    if "operators" in variables:
        return _describe_composition(variables["operators"])
    return _describe_closure(getattr(operator, "__name__", "").strip("_"), variables)


def get_composed_operators(operator: Any) -> tuple[Any, ...]:
    """The parts of an operator that is built with `compose`. It is empty for any other."""
    return read_closure(operator).get("operators", ())  # type: ignore[no-any-return]


def _describe_composition(parts: tuple[Any, ...]) -> OperatorCall:
    match [describe_operator(part) for part in parts]:
        case [("map", args, _), ("merge", (), {"max_concurrent": 1})]:
            return OperatorCall("concat_map", args, {})
        case [("map" | "map_indexed" as name, args, _), ("switch_latest", _, _)]:
            return OperatorCall(f"switch_{name}", args, {})
        case [("map", [mapper], _)] if getattr(mapper, "__qualname__", "").endswith(".<locals>.starred"):
            return OperatorCall(mapper.__qualname__.partition(".")[0], (read_closure(mapper)["mapper"],), {})
    return OperatorCall("compose", parts, {})


def _describe_closure(name: str, variables: dict[str, Any]) -> OperatorCall:
    """RxPY keeps each argument under its parameter's name, with an underscore if it applied a default."""
    values = {{"cmp": "comparer"}.get(key, key.rstrip("_")): value for key, value in variables.items()}
    if name == "sequence_equal":  # It has passed an iterable, which a `Flux` is too, to `from_iterable`.
        wrapper = read_closure(getattr(values["second"], "_subscribe", None))
        if "iterable" in wrapper and wrapper["scheduler"] is None:
            values["second"] = wrapper["iterable"]
    args: list[Any] = []
    kwargs = {}
    for parameter in _get_parameters(name):
        value = values.get(parameter.name, parameter.default)
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[parameter.name] = value
        else:
            args += value if parameter.kind is parameter.VAR_POSITIONAL else [value]
    return OperatorCall(name, tuple(args), kwargs)


@cache
def _get_parameters(name: str) -> tuple[Parameter, ...]:
    function = getattr(operators, name, None)
    return tuple(signature(function).parameters.values()) if function else ()


@cache
def get_parameter_names(operator_name: str, count: int) -> list[str]:
    """The names of an operator's first `count` positional parameters. That of `*args` is repeated."""
    names = [each.name for each in _get_parameters(operator_name) if each.kind is not each.KEYWORD_ONLY]
    return (names + names[-1:] * count)[:count]


def forwards_inner_items(source: Observable[Any], operator_names: frozenset[str]) -> bool:
    """Whether `source` is built only from RxPY's operators and sources with these names."""
    function: Any = source._subscribe
    factory = read_closure(function).get("factory")
    if describe_operator(factory):  # `scan` and other operators are built on `defer`.
        function = factory
    if getattr(function, "__qualname__", "").partition(".")[0].rstrip("_") not in operator_names:
        return False
    upstream: Any = read_closure(function).get("source")
    is_flattening = function.__qualname__.startswith(("merge", "switch"))
    return is_flattening or type(upstream) is not Observable or forwards_inner_items(upstream, operator_names)


def read_closure(function: Any) -> dict[str, Any]:
    cells = getattr(function, "__closure__", None) or ()
    return {function.__code__.co_freevars[index]: cell.cell_contents for index, cell in enumerate(cells)}
