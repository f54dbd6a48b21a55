"""Recorded provider streams, through a run's log and both encoders, into the npm clients."""

import json
import os
import subprocess

import pytest
from fastapi import FastAPI

from reactive_chat import ChatError
from reactive_chat.runs import RunManager
from reactive_chat.web import ag_ui_response, ai_sdk_response
from tests.support.asgi import serve  # noqa: F401
from tests.support.npm_clients import npm_clients  # noqa: F401
from tests.support.recordings import ROOT, Case, aggregate_or_error

pytestmark = pytest.mark.slow


def describe_response(response):
    output, usage = response.result.output, response.metadata.usage
    return {
        "text": output.text + (output.refusal or ""),
        "reasoning": output.reasoning or "",
        "calls": [[call.name, json.loads(call.arguments) or {}] for call in output.tool_calls],
        "total_tokens": usage and usage.total_tokens,
    }


@pytest.mark.skipif(not ROOT.exists(), reason=f"no recordings found in {ROOT}")
def test_the_clients_build_the_aggregated_response(npm_clients, serve):  # noqa: F811
    cases = [case for case in map(Case, sorted(ROOT.glob("*/*.json"))) if case.metadata["status"] == 200]
    streams = [case.create_chunked_model([case.body]).stream("Hi") for case in cases]
    app, runs = FastAPI(), RunManager()

    @app.post("/{protocol}/{index}")
    async def send_stream(protocol: str, index: int):
        respond = ai_sdk_response if protocol == "ai" else ag_ui_response
        return respond(runs.attach(await runs.astart(streams[index])))

    environment = os.environ | {"SERVICE_URL": serve(app)}
    output = subprocess.check_output(["node", "replay.js", str(len(cases))], cwd=npm_clients, env=environment)
    for case, stream, line in zip(cases, streams, output.splitlines(), strict=True):
        outcome, results = aggregate_or_error(stream), json.loads(line)
        if isinstance(outcome, ChatError):
            assert all(results[0]["error"] in result["error"] for result in results), case.path
        else:
            assert results == [describe_response(outcome)] * 2, case.path
