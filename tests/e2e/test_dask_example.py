"""The Dask example, run as a subprocess with Dask workers and a Redis server."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import redis

from tests.support.openai_chat import DONE, encode_event
from tests.support.server import Reply

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "dask_batch.py"


@pytest.mark.timeout(300)
def test_workers_share_one_limit_and_one_budget(server, redis_url):
    lock, overlaps = threading.Lock(), []

    def handle_request(request):
        overlaps.append(lock.locked())
        with lock:
            time.sleep(0.1)
        usage = {"prompt_tokens": 10, "completion_tokens": 200, "total_tokens": 210}
        return Reply(
            encode_event(request.json["messages"][0]["content"].upper(), finish="stop", usage=usage), DONE
        )

    server.reply(handle_request)
    with redis.Redis.from_url(redis_url) as client:
        for key in client.scan_iter("reactive_chat:*"):
            client.delete(key)
    questions = [f"q{number}" for number in range(16)]
    options = f"--redis {redis_url} --concurrency 1 --tokens 2200 --per-task 3".split()
    environment = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "k",
        "REACTIVE_CHAT_MODEL": "openai:m",
    }
    result = subprocess.run(
        [sys.executable, EXAMPLE, *options, *questions],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row["question"] for row in rows] == questions, result.stderr
    successful_rows = [row for row in rows if "answer" in row]
    assert all(row["answer"] == row["question"].upper() for row in successful_rows)
    assert all("budget" in row["error"] for row in rows if row not in successful_rows)
    assert len(successful_rows) == len(server.requests) == 10
    assert not any(overlaps)
    assert "after: 2100" in result.stderr and result.returncode == 1
