"""Credentials from botocore's container provider, whose refresh window depends on their lifetime."""

import asyncio
import datetime
import json
import os
import threading
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import botocore.credentials

from reactive_chat import chat_model
from tests.support.protocols import bedrock
from tests.support.server import Reply, run_tcp_server


def test_long_lived_credentials_refresh_without_blocking_the_event_loop(server, monkeypatch, tmp_path):
    now = datetime.datetime.now(datetime.UTC)
    loop, was_loop_responsive = asyncio.new_event_loop(), []

    class VirtualDatetime(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return now

    class CredentialsHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            loop.call_soon_threadsafe((callback_ran := threading.Event()).set)
            was_loop_responsive.append(callback_ran.wait(1.5))
            keys = {"AccessKeyId": f"KEY{len(was_loop_responsive)}", "SecretAccessKey": "s", "Token": "t"}
            self.send_response_only(200)
            self.end_headers()
            expiration = (now + datetime.timedelta(hours=6)).isoformat()
            self.wfile.write(json.dumps(keys | {"Expiration": expiration}).encode())

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    virtual_module = SimpleNamespace(**vars(datetime) | {"datetime": VirtualDatetime})
    monkeypatch.setattr(botocore.credentials, "datetime", virtual_module)
    server.reply(Reply(*bedrock.answer("Hi"), content_type=bedrock.CONTENT_TYPE))

    with run_tcp_server(CredentialsHandler) as endpoint, asyncio.Runner(loop_factory=lambda: loop) as runner:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://{endpoint.address}/")
        model = chat_model("bedrock:model", base_url=server.url, retries=0)
        for minutes in (0, 10, 300):  # The last request is 50 minutes before the expiration.
            now += datetime.timedelta(minutes=minutes)
            runner.run(model.acall("Hi"))

    key_ids = [r.headers["authorization"].split("=")[1].split("/")[0] for r in server.requests]
    assert key_ids == ["KEY1", "KEY1", "KEY2"]
    assert was_loop_responsive == [True, True]
