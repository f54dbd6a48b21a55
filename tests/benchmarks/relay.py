"""CPU per chunk of a web server that relays a model's stream: python -m tests.benchmarks.relay

The provider, the relay and the clients are three processes. Only the relay's CPU counts.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import subprocess
import sys
import time
from functools import partial

from .loads import LOADS
from .protocols import openai
from .runner import ROOT, Runner, measure_medians
from .worker import check_answers

MESSAGES = LOADS["burst"].build_input().messages


def prepare_ours(base_url, completions):
    from reactive_chat import chat_model
    from reactive_chat.web import chat_completions_response, sse_response

    model = chat_model(openai.MODEL, base_url=base_url, api_key="k")
    respond = chat_completions_response if completions else sse_response
    return lambda: respond(model.stream(MESSAGES))


def create_sdk_event_generator(base_url, completions):
    create = openai.create_aiohttp_sdk_client(base_url).chat.completions.create

    async def generate_events():
        async for chunk in await create(model="x", messages=MESSAGES, stream=True):
            if completions:
                yield f"data: {chunk.model_dump_json(exclude_unset=True)}\n\n".encode()
            elif chunk.choices and (text := chunk.choices[0].delta.content):
                yield f"event: text\ndata: {json.dumps({'text': text})}\n\n".encode()

    return generate_events


def prepare_sdk_sse_starlette(base_url, completions):
    from sse_starlette import EventSourceResponse

    generate_events = create_sdk_event_generator(base_url, completions)
    return lambda: EventSourceResponse(generate_events())


def prepare_sdk_streaming_response(base_url, completions):
    from starlette.responses import StreamingResponse

    generate_events = create_sdk_event_generator(base_url, completions)
    return lambda: StreamingResponse(generate_events(), media_type="text/event-stream")


RELAYS = {
    relay.__name__.removeprefix("prepare_"): relay
    for relay in (prepare_ours, prepare_sdk_sse_starlette, prepare_sdk_streaming_response)
}


async def run_relay(name, base_url, response_format):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    respond = RELAYS[name](base_url, response_format == "completions")

    async def handle_chat(request):
        return respond()

    async def get_cpu_time(request):
        if "collect" in request.query_params:
            gc.collect()
        return JSONResponse(time.process_time())

    app = Starlette(routes=[Route("/chat", handle_chat, methods=["POST"]), Route("/cpu", get_cpu_time)])
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", 0, log_level="warning", timeout_keep_alive=600))
    server_task = asyncio.create_task(server.serve())
    while not (server.started or server_task.done()):
        await asyncio.sleep(0.01)
    print(server.servers[0].sockets[0].getsockname()[1], flush=True)
    # Standard input closes when the parent process exits, so the relay is never orphaned.
    await asyncio.to_thread(sys.stdin.read)


@contextlib.contextmanager
def start_relay_process(runner, *arguments):
    command = [sys.executable, "-m", __spec__.name, "--relay", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=runner.environment, **pipes) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def extract_text(body):
    events = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
    deltas = [choice["delta"] for event in events for choice in event.get("choices", ())]
    return "".join([part.get("text") or part.get("content") or "" for part in events + deltas])


async def measure_relay(url, load):
    """Return the relay's CPU time per chunk, in microseconds."""
    import aiohttp

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def fetch_body(method, path):
            async with session.request(method, path, raise_for_status=True) as response:
                return await response.read()

        async def run_load(load):
            bodies = await asyncio.gather(*(fetch_body("POST", "/chat") for _ in range(load.streams)))
            check_answers([map(extract_text, bodies)], load)

        await run_load(load.create_warm_up())
        before = float(await fetch_body("GET", "/cpu?collect"))
        await run_load(load)
        return (float(await fetch_body("GET", "/cpu")) - before) / load.units * 1e6


def take_sample(name, response_format, load):
    runner = Runner(timeout=None)
    with (
        runner.run_server("openai", load) as origin,
        start_relay_process(runner, name, origin + openai.BASE_PATH, response_format) as url,
    ):
        return asyncio.run(measure_relay(url, load))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="small loads, to check that it runs")
    parser.add_argument("--format", choices=["events", "completions"], default="events")
    parser.add_argument("--relay", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.relay:
        return asyncio.run(run_relay(*options.relay))
    print(f"| µs of CPU per chunk | {' | '.join(RELAYS)} | faster peer / ours |\n{'|---' * 5}|")
    for name in "burst", "paced-100":
        load = LOADS[name].reduce_size() if options.quick else LOADS[name]
        costs = measure_medians(
            partial(take_sample, response_format=options.format, load=load), RELAYS, options.repeat
        )
        cells = " | ".join(f"{cost:.1f}" for cost in costs)
        print(f"| {name} | {cells} | {min(costs[1:]) / costs[0]:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
