"""A uvicorn server on a loopback socket."""

import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.server import wait_until


@contextmanager
def run_asgi_server(app):
    """Run an ASGI app on a thread, and yield its URL."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)


@pytest.fixture
def serve():
    """`serve(app)` starts a server and returns its URL. The server stops when the test ends."""
    with ExitStack() as servers:
        yield lambda app: servers.enter_context(run_asgi_server(app))
