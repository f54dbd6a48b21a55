"""Measures a list of jobs through each way to consume a stream.

A job is a `RequestSpec`, a `Flux[str]`, which has no `call()`, or an async function, which is only awaited.
"""

import asyncio
import time
from concurrent.futures import Future

from reactive_chat import Flux


def get_flux(job):
    return job if isinstance(job, Flux) else job.stream().content()


async def iterate_jobs(jobs):
    return [await job() if callable(job) else "".join([text async for text in get_flux(job)]) for job in jobs]


def subscribe_to_job(job):
    texts, done = [], Future()
    get_flux(job).subscribe(texts.append, done.set_exception, lambda: done.set_result("".join(texts)))
    return done.result()


INTERFACES = {
    "async for": lambda jobs: asyncio.run(iterate_jobs(jobs)),
    "for": lambda jobs: ["".join(get_flux(job)) for job in jobs],
    "subscribe": lambda jobs: list(map(subscribe_to_job, jobs)),
    "call()": lambda jobs: [job.call().content() for job in jobs],
}


def measure_cell(create_case, size, interface):
    costs = []
    for is_enabled in True, False:
        jobs, expected = create_case(size, is_enabled)
        if interface != "async for" and (
            callable(jobs[0]) or (interface == "call()" and isinstance(jobs[0], Flux))
        ):
            return ""
        start = time.process_time()
        text = "".join(INTERFACES[interface](jobs))
        costs.append((time.process_time() - start) / size * 1e6)
        if text != expected:
            raise ValueError(f"Expected the text {expected[:40]!r} through {interface}, got {text[:40]!r}")
    return "{:,.0f} / {:,.0f}".format(*costs)
