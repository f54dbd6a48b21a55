"""Makes uvloop the event loop of the process, without the deprecated event loop policies."""

import asyncio


def use_uvloop():
    import uvloop

    asyncio.new_event_loop = asyncio.events.new_event_loop = uvloop.new_event_loop
    with asyncio.Runner() as runner:
        assert isinstance(runner.get_loop(), uvloop.Loop)
