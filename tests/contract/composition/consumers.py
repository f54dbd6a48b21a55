"""The ways to consume a run. Each passes every text item to `run.receive`, and raises the stream's error."""

import asyncio
import threading
import time
from concurrent.futures import Future

from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat import batch


def consume_with_for(run):
    for text in run.build_text_stream():
        time.sleep(run.script.consumer_delay)
        if run.receive(text):
            break


async def consume_with_async_for(run):
    async for text in run.build_text_stream():
        await asyncio.sleep(run.script.consumer_delay)
        if run.receive(text):
            if run.stack.ending == "break":
                break
            asyncio.current_task().cancel()
            await asyncio.Future()


def consume_with_run(run):
    build_observed_stream(run).default_if_empty().run()


async def consume_with_await(run):
    await build_observed_stream(run, create_canceller()).default_if_empty()


def consume_with_subscribe(run, *, is_async=False):
    subscription, has_subscribed, result = SingleAssignmentDisposable(), threading.Event(), Future()
    subscribing_thread = threading.current_thread()

    def receive(text):
        if run.receive(text):
            # A callback on another thread can run before `subscribe` has returned the subscription.
            if threading.current_thread() is not subscribing_thread:
                assert has_subscribed.wait(run.timeout)
            subscription.dispose()
            result.set_result(None)

    def on_next(text):
        time.sleep(run.script.consumer_delay)
        receive(text)

    async def on_next_async(text):
        await asyncio.sleep(run.script.consumer_delay)
        receive(text)

    subscription.disposable = run.build_text_stream().subscribe(
        on_next_async if is_async else on_next, result.set_exception, lambda: result.set_result(None)
    )
    has_subscribed.set()
    try:
        run.wait_for_result(result)
    finally:
        subscription.dispose()


def consume_with_call(run):
    run.receive_call_result(run.build_request().call())


async def consume_with_acall(run):
    run.on_stall = create_canceller()
    run.receive_call_result(await run.build_request().acall())


def consume_with_batch(run):
    """Run a batch of one row twice, so that the second run resumes from the checkpoint."""
    run.start_conversation("first")
    for _ in range(2):
        (row,) = batch(
            ["item"], lambda _: run.build_text_stream(), checkpoint=run.checkpoint_path, progress=False
        )
        if row.error:
            raise row.error
        run.rows.append({"value": row.value, "usage": row.usage, "resumed": row.resumed})


def build_observed_stream(run, on_end_marker=None):
    """`run()` and `await` return only the last item, so the last operator acts as the subscriber."""

    def receive(text):
        time.sleep(run.script.consumer_delay)
        if run.receive(text):
            on_end_marker()

    return run.build_text_stream().do_action(receive)


def create_canceller():
    """Return a function that cancels the current task from any thread."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    return lambda: loop.call_soon_threadsafe(task.cancel)
