"""One receive buffer for all of an event loop's TLS connections, in place of 256 KiB for each.

asyncio has no setting for this, so the buffer is assigned to private attributes of its `SSLProtocol`.
An open TLS stream then uses 75 KiB instead of 331. Sharing is safe because asyncio copies the received
bytes out of the buffer before it reads from another socket.
"""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

_buffers = WeakKeyDictionary[asyncio.AbstractEventLoop, memoryview]()


def share_tls_buffer(transport: object) -> None:
    """Make `transport` receive into the running loop's buffer. A no-op for plain TCP and for uvloop."""
    protocol: Any = getattr(transport, "_ssl_protocol", None)
    if hasattr(protocol, "_ssl_buffer_view"):
        buffer = _buffers.setdefault(asyncio.get_running_loop(), protocol._ssl_buffer_view)
        protocol._ssl_buffer = protocol._ssl_buffer_view = buffer
