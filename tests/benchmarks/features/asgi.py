"""Reads an ASGI response in process, as a server would."""

import asyncio
import json


async def read_text(response):
    """Return the joined text deltas of an event stream of `sse_response`, the AI SDK or AG-UI."""
    bodies = []

    async def send(message):
        bodies.append(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "headers": [], "asgi": {"spec_version": "2.4"}}
    await response(scope, asyncio.Event().wait, send)
    lines = [line[6:] for line in b"".join(bodies).split(b"\n") if line.startswith(b"data: {")]
    return "".join(
        [event.get("delta") or event.get("text", "") for event in json.loads(b"[%b]" % b",".join(lines))]
    )
