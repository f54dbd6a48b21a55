"""A reverse proxy on loopback, which selects a server for each request and can simulate a network failure."""

import select
import socket
import socketserver
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from tests.support.server import run_tcp_server


class Proxy:
    """`select_upstream` maps a request's method and path to a URL. `requests` has all three for each."""

    def __init__(self, select_upstream):
        self.select_upstream, self.requests, self.connections = select_upstream, [], set()
        self.url = None
        self.is_offline = False

    def go_offline(self):
        self.is_offline = True
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def forward(self, client):
        head = b""
        while b"\r\n\r\n" not in head:
            if not (data := client.recv(65536)) or self.is_offline:
                return
            head += data
        method, path, _ = head.decode(errors="replace").split(" ", 2)
        upstream_url = self.select_upstream(method, path)
        self.requests.append((method, path, upstream_url))
        with socket.create_connection(("127.0.0.1", urlsplit(upstream_url).port)) as upstream:
            # One request per connection, so that each request is routed.
            upstream.sendall(head.replace(b"Connection: keep-alive", b"Connection: close", 1))
            while True:
                for source in select.select([client, upstream], [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    (upstream if source is client else client).sendall(data)


@contextmanager
def run_proxy(select_upstream):
    proxy = Proxy(select_upstream)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            proxy.connections.add(self.request)
            with suppress(OSError):
                proxy.forward(self.request)
            proxy.connections.discard(self.request)

    with run_tcp_server(Handler) as server:
        proxy.url = f"http://{server.address}"
        try:
            yield proxy
        finally:
            proxy.go_offline()
