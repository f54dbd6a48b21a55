"""A paced Chat Completions server.

The question is "<id> <delta count> <interval> <barrier size>". Each delta is "<index>@<time of sending> ".
A response waits at its middle until `barrier size` responses have reached theirs.
"""

import asyncio
import random
import socket
import sys
import time
from collections import Counter

from aiohttp import web

from tests.support.openai_chat import encode_event, encode_response

request_counts, close_times, waiting_ids = Counter(), {}, set()
all_open = asyncio.Event()


async def send_answer(request):
    question_id, *numbers = (await request.json())["messages"][-1]["content"].split()
    delta_count, interval, barrier_size = int(numbers[0]), float(numbers[1]), int(numbers[2])
    request_counts[question_id] += 1
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    try:
        await response.prepare(request)
        await asyncio.sleep(random.Random(question_id).random() * interval)
        for index in range(delta_count):
            if barrier_size and index == delta_count // 2:
                waiting_ids.add(question_id)
                await all_open.wait() if len(waiting_ids) < barrier_size else all_open.set()
            await response.write(encode_event({"content": f"{index}@{time.monotonic():.5f} "}))
            await asyncio.sleep(interval)
        await response.write_eof(b"".join(encode_response()))
    except asyncio.CancelledError, ConnectionError:
        close_times[question_id] = time.monotonic()
    return response


async def get_state(_request):
    state = {"request_counts": request_counts, "close_times": close_times, "all_open": all_open.is_set()}
    return web.json_response(state)


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/chat/completions", send_answer), web.get("/", get_state)])
    listener = socket.socket(fileno=int(sys.argv[1]))
    web.run_app(app, sock=listener, backlog=4096, handler_cancellation=True, access_log=None, print=None)
