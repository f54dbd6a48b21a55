"""Support for gevent's `patch_all()`, after which our threads are greenlets on the caller's OS thread.

asyncio stores the running loop and task for each OS thread, and has no public way to set them. Every
greenlet would therefore appear to run on the background loop.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

# What `from module import name` still refers to, if the import preceded the patch.
_PATCHED_NAMES = {
    "threading": ("Event", "Lock", "RLock", "get_ident"),
    "queue": ("SimpleQueue",),
    "time": ("sleep",),
}

_patch_hooks: list[Callable[[], object]] = []
_is_adapted = False


def register_patch_hook(hook: Callable[[], object]) -> None:
    """`hook` recreates state that holds unpatched locks, queues or threads."""
    _patch_hooks.append(hook)
    if _is_adapted:  # Its module was imported on use.
        hook()


def adapt_to_gevent() -> None:
    """Adapt this package, once, if gevent has patched `threading`. Call it before using a thread."""
    global _is_adapted
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or _is_adapted or not monkey.is_module_patched("threading"):
        return
    _is_adapted = True
    _rebind_imported_names(monkey)
    _isolate_asyncio_state()
    for hook in _patch_hooks:
        hook()


def adapt_loop_to_gevent(loop: asyncio.AbstractEventLoop) -> None:
    if _is_adapted:
        loop._watcher = _ChildWatcher()  # type: ignore[attr-defined]


class _ChildWatcher:
    """Waits through gevent's `Popen`. asyncio's call of `waitpid` would block every greenlet."""

    def add_child_handler(self, pid: int, callback: Callable[..., object], transport: Any) -> None:
        loop, process = asyncio.get_running_loop(), transport.get_extra_info("subprocess")

        def wait_for_exit() -> None:
            loop.call_soon_threadsafe(callback, pid, process.wait(), transport)

        threading.Thread(target=wait_for_exit, daemon=True).start()


def _rebind_imported_names(monkey: Any) -> None:
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("reactive_chat.")]
    for source, names in _PATCHED_NAMES.items():
        for name, original in zip(names, monkey.get_original(source, names), strict=True):
            for module in modules:
                if vars(module).get(name) is original:
                    setattr(module, name, getattr(sys.modules[source], name))


def _isolate_asyncio_state() -> None:
    """Hide a greenlet's loop while it waits in the hub. Direct switches, as in SQLAlchemy, keep the loop."""
    greenlet, hub_class = import_module("greenlet"), import_module("gevent.hub").Hub
    swap_current_task = asyncio.tasks._swap_current_task  # type: ignore[attr-defined]
    states = WeakKeyDictionary[object, Any]()

    def on_switch(event: str, greenlets: tuple[object, object]) -> None:
        origin, target = greenlets
        if isinstance(target, hub_class):
            if (loop := asyncio._get_running_loop()) is not None:
                states[origin] = loop, swap_current_task(loop, None), sys.get_asyncgen_hooks()
                asyncio._set_running_loop(None)
                sys.set_asyncgen_hooks(None, None)
        elif state := states.pop(target, None):
            loop, task, asyncgen_hooks = state
            asyncio._set_running_loop(loop)
            swap_current_task(loop, task)
            sys.set_asyncgen_hooks(*asyncgen_hooks)
        if previous_tracer:
            previous_tracer(event, greenlets)

    previous_tracer = greenlet.settrace(on_switch)
