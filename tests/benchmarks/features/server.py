"""The server process. It rejects a request with incorrect tool results or history."""

import itertools
import json
import sys

from tests.support.openai_chat import DONE, encode_event, encode_usage
from tests.support.server import Reply, Server, build_json_reply

from ..protocols import openai
from .tasks import FAILING_MODEL, TASKS, TOOL_ROUND_COUNT


def build_reply(events):
    return Reply(b"".join(events), headers=openai.HEADERS)


def build_text_reply(load):
    return build_reply(itertools.chain(*openai.encode_events(load.generate_tokens())))


def build_tool_call_reply(index):
    opening = {"id": f"call_{index}", "type": "function", "function": {"name": "get_stock", "arguments": ""}}
    fragments = [
        opening,
        *({"function": {"arguments": text}} for text in ('{"', "item", '":', str(index), "}")),
    ]
    fields = {"object": "chat.completion.chunk", "created": 1760000000}
    deltas = [{"role": "assistant"}, *({"tool_calls": [{"index": 0} | fragment]} for fragment in fragments)]
    return build_reply(
        [
            *(encode_event(delta, **fields) for delta in deltas),
            encode_event(finish="tool_calls", **fields),
            encode_usage(),
            DONE,
        ]
    )


def main(task, fields, _certificate):
    load = TASKS[task]._make(fields)
    calls = [build_tool_call_reply(index) for index in range(TOOL_ROUND_COUNT)]
    warm_up = load.create_warm_up()
    miss = build_json_reply({"error": {"message": "Unexpected cache miss."}}, 400)
    timed_replies = itertools.repeat(miss if task == "cache-hit" else build_text_reply(load))
    answers = itertools.chain([build_text_reply(warm_up)] * warm_up.requests, timed_replies)

    def handle_request(request):
        messages = request.json["messages"]
        if request.json["model"] == FAILING_MODEL:
            return build_json_reply({"error": {"message": "Overloaded."}}, 503)
        if task in ("ai-sdk", "ag-ui") and len(messages) != load.messages:
            return build_json_reply({"error": {"message": "Unexpected history."}}, 400)
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if results != [f"{index * 7} in stock" for index in range(len(results))]:
            return build_json_reply({"error": {"message": "Unexpected tool result."}}, 400)
        if task == "advised" and messages[-1]["content"] != f"Turn {len(messages) // 2}":
            return build_json_reply({"error": {"message": "Unexpected history."}}, 400)
        return calls[len(results)] if task == "tools" and len(results) < TOOL_ROUND_COUNT else next(answers)

    with Server().reply(handle_request) as server:
        print(server.server_port, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
