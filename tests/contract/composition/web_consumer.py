"""Consumes a run as the HTTP client of a front-end protocol does."""

import asyncio
import json


async def consume_with_response(respond, run):
    errors = []

    async def send(message):
        for line in message.get("body", b"").decode().splitlines():
            if line.startswith("data: {") and "delta" in (event := json.loads(line.removeprefix("data: "))):
                run.receive(event["delta"])

    response = respond(run.build_text_stream(), error_message=errors.append)
    await response({"type": "http", "method": "POST", "headers": []}, asyncio.Event().wait, send)
    if errors:
        raise errors[0]
