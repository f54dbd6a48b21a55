"""Compressed bodies and their checksums."""

import gzip
import zlib

import httpx
import httpx2
import pytest

import reactive_chat as rc
from reactive_chat.transport import compression
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response
from tests.support.server import HANG, TRUNCATE, Reply

BODY = b"".join(encode_response("pay 100"))
GZIP = {"content-encoding": "gzip"}


@pytest.fixture(params=[None, httpx, httpx2], ids=["default", "httpx", "httpx2"])
def model(request, server):
    client = request.param and request.param.AsyncClient(verify=False)
    return create_mock_model(server, http_client=client, retries=0)


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(BODY)),
        ("GZIP", gzip.compress(BODY[:200]) + gzip.compress(BODY[200:])),
        ("gzip", gzip.compress(b": comment\n" * 50_000 + BODY)),
        ("deflate", zlib.compress(BODY)),
        ("deflate", zlib.compress(BODY, wbits=-15)),
        ("identity", BODY),
    ],
    ids=["gzip", "two members", "large", "zlib", "raw deflate", "identity"],
)
def test_valid_body_with_a_late_trailer(server, model, encoding, body):
    server.reply(Reply(body[:1], body[1:-4], 0.01, body[-4:], headers={"content-encoding": encoding}))
    assert model.call("Hi").text == "pay 100"


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_padding_after_the_checksum_is_ignored(server, model, encoding, compress):
    body = compress(BODY.removesuffix(DONE))  # Without the final event, the body is read to its end.
    server.reply(Reply(body + b"\0\0", 0.01, b"\r\n", headers={"content-encoding": encoding}))
    assert model.call("Hi").text == "pay 100"


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_wrong_checksum_after_the_final_event_fails_the_run(server, model, encoding, compress):
    body = compress(BODY, 0).replace(b"pay 100", b"pay 900")
    server.reply(Reply(body[:-8], 0.02, body[-8:], headers={"content-encoding": encoding}))
    chunks = []
    with pytest.raises(rc.MalformedStreamError, match="check"):
        chunks.extend(model.stream("Hi"))
    assert not any(chunk.is_terminal for chunk in chunks)


@pytest.mark.parametrize("ending", [b"", TRUNCATE, HANG])
def test_missing_checksum_is_a_truncation(server, model, monkeypatch, ending):
    monkeypatch.setattr(compression, "_TRAILER_SECONDS", 0.05)
    server.reply(Reply(gzip.compress(BODY)[:-8], ending, headers=GZIP))
    with pytest.raises(rc.TruncatedStreamError):
        model.call("Hi")


def test_tool_does_not_run_with_corrupted_arguments(server):
    amounts = []

    def pay(amount: int) -> None:
        amounts.append(amount)

    call = {"index": 0, "id": "c", "function": {"name": "pay", "arguments": '{"amount": 100}'}}
    events = [encode_event({"tool_calls": [call]}), *encode_response(finish="tool_calls")]
    body = gzip.compress(b"".join(events), 0).replace(b" 100", b" 900")
    server.reply(Reply(body[:-8], 0.02, body[-8:], headers=GZIP))
    with pytest.raises(rc.MalformedStreamError):
        rc.ChatClient(create_mock_model(server)).prompt("Hi").tools(pay).call()
    assert amounts == []
