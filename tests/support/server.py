"""A scripted HTTP server on a real loopback socket."""

import json
import select
import socket
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A reply step is bytes (one HTTP chunk), a delay in seconds, an Event to wait for, or one of these.
HANG = "send nothing until the client disconnects"
TRUNCATE = "close without ending the body"
RESET = "reset the connection"


class Reply:
    """`steps` may be one iterable, such as an infinite generator. `status=None` sends no headers."""

    def __init__(self, *steps, status=200, content_type="text/event-stream", headers=None):
        is_iterable = (
            len(steps) == 1 and not isinstance(steps[0], (bytes, str)) and hasattr(steps[0], "__iter__")
        )
        self.steps = steps[0] if is_iterable else steps
        self.status = status
        self.headers = ({"content-type": content_type} if content_type else {}) | (headers or {})


def build_json_reply(data, status=200, headers=None):
    return Reply(json.dumps(data).encode(), status=status, content_type="application/json", headers=headers)


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    connection: int
    arrived: float = field(default_factory=time.monotonic)
    bytes_sent: int = 0
    client_disconnected: threading.Event = field(default_factory=threading.Event)

    @property
    def json(self):
        return json.loads(self.body)


@contextmanager
def run_tcp_server(handler_class):
    """Serve a protocol other than HTTP/1.1 on loopback. Yield the server, whose `address` is host:port."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler_class) as server:
        server.daemon_threads, server.address = True, f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


class Server(ThreadingHTTPServer):
    """Sends its replies in order, and repeats the last. A reply may be a function of the request."""

    daemon_threads = True
    request_queue_size = 2048

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests, self.sockets, self.replies = [], [], []
        self.lock = threading.Lock()

    def reply(self, *replies):
        self.replies = list(replies)
        return self

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for connection in self.sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        pass


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        with self.server.lock:
            self.connection_index = len(self.server.sockets)
            self.server.sockets.append(self.connection)

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(
            self.path, {k.lower(): v for k, v in self.headers.items()}, body, self.connection_index
        )
        with self.server.lock:
            self.server.requests.append(request)
            replies = self.server.replies
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
        self.close_connection = True
        try:
            self.send_reply(reply(request) if callable(reply) else reply, request)
        except OSError:
            request.client_disconnected.set()

    def send_reply(self, reply, request):
        if reply.status is not None:
            self.send_response(reply.status)
            for name, value in (reply.headers | {"transfer-encoding": "chunked"}).items():
                self.send_header(name, value)
            self.end_headers()
        for step in reply.steps:
            if isinstance(step, bytes):
                if step:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(step), step))
                    request.bytes_sent += len(step)
            elif isinstance(step, threading.Event):
                while not step.is_set():
                    self.wait_unless_disconnected(0.005)
            elif step is RESET:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.rfile.close()
                return self.connection.close()
            elif step is TRUNCATE:
                return None
            else:
                self.wait_unless_disconnected(3600 if step is HANG else step)
        self.wfile.write(b"0\r\n\r\n")
        self.close_connection = False
        return None

    def wait_unless_disconnected(self, seconds):
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if poll.poll(seconds * 1000):
            raise ConnectionResetError


def wait_until(condition, seconds=60):
    """Poll `condition` until it is true, or fail after a timeout of `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {seconds} s waiting for {condition}"
        time.sleep(0.005)
