"""Amazon Bedrock's ConverseStream. The official SDK, boto3, has no async client."""

import os
import random
import string

from ..clients import BLOCKING, MAX_THREADS, Client

MODEL = "bedrock:x"
BASE_PATH = ""
HEADERS = {
    "content-type": "application/vnd.amazon.eventstream",
    "x-amzn-requestid": "7d1c0b52-3f6e-4a89-b0d4-92e5c8a1f637",
}


def encode_events(tokens):
    from tests.support.protocols.bedrock import START, ending, event

    rng = random.Random(0)

    def encode_delta(token):
        padding = string.ascii_letters[: rng.randrange(52)]
        return event("contentBlockDelta", contentBlockIndex=0, delta={"text": token}, p=padding)

    closing = [event("contentBlockStop", contentBlockIndex=0), *ending(tokens=len(tokens))]
    return [START], [encode_delta(token) for token in tokens], closing


def prepare_sdk_sync(base_url, chat):
    # boto3 sends a bearer key only over HTTPS, so it signs each request, which ours here does not.
    os.environ.update(AWS_EC2_METADATA_DISABLED="true")
    import boto3
    from botocore.config import Config

    config = Config(max_pool_connections=MAX_THREADS, read_timeout=600)
    session = boto3.Session("id", "secret", region_name="us-east-1")
    client = session.client("bedrock-runtime", endpoint_url=base_url, config=config)
    request = {"modelId": "x", "system": [], "messages": []}
    for message in chat.messages:
        if message["role"] == "system":
            request["system"].append({"text": message["content"]})
        else:
            request["messages"].append({"role": message["role"], "content": [{"text": message["content"]}]})
    if specs := [
        {
            "name": tool["name"],
            "description": tool["description"],
            "inputSchema": {"json": tool["parameters"]},
        }
        for tool in chat.tools
    ]:
        request["toolConfig"] = {"tools": [{"toolSpec": spec} for spec in specs]}

    def send_request():
        stream = client.converse_stream(**request)["stream"]
        return "".join(
            [item["contentBlockDelta"]["delta"]["text"] for item in stream if "contentBlockDelta" in item]
        )

    return send_request


PEERS = [Client("boto3", BLOCKING, prepare_sdk_sync)]
