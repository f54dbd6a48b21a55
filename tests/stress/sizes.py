"""Measures the CPU time of 10x the input. Only the results are asserted, not the times."""

import json
import time

from reactive_chat import AssistantMessage, ChatClient, UserMessage, chat_model
from reactive_chat import operators as chat
from reactive_chat.advisors import memory
from reactive_chat.stores import InProcessStore
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.recordings import create_chunked_client
from tests.support.server import Reply, Server


def create_model_with_read_size(events, read_size):
    """Create a model that reads `read_size` bytes at a time, which a socket would not guarantee."""
    body = b"".join(events)
    client = create_chunked_client(
        [body[start : start + read_size] for start in range(0, len(body), read_size)]
    )
    return chat_model("openai:m", base_url="http://127.0.0.1", api_key="k", http_client=client)


def prepare_streamed_chunks(size, server):
    model = create_mock_model(
        server.reply(Reply(*[encode_event("word ") * 1000] * (size // 1000), *encode_response()))
    )
    return lambda: len(list(model.stream("Hi").pipe(chat.extract_text()))) == size


def prepare_aggregated_chunks(size, server):
    model = create_mock_model(
        server.reply(Reply(*[encode_event("word ") * 1000] * (size // 1000), *encode_response()))
    )
    return lambda: ChatClient(model).prompt("Hi").call().content() == "word " * size


def prepare_large_event(size, _server):
    model = create_model_with_read_size(encode_response("x" * size), 100)
    return lambda: model.call("Hi").text == "x" * size


def prepare_tool_arguments(size, _server):
    arguments = json.dumps({"text": "x" * size})
    functions = [
        {"name": "save"},
        *({"arguments": arguments[offset : offset + 50]} for offset in range(0, size + 20, 50)),
    ]
    calls = [encode_event({"tool_calls": [{"index": 0, "function": function}]}) for function in functions]
    model = create_model_with_read_size([*calls, *encode_response(finish="tool_calls")], 16_384)
    return lambda: model.call("Hi").result.output.tool_calls[0].arguments == arguments


def prepare_history(size, server):
    store = InProcessStore()
    for index in range(size // 2):
        store.add_turn(
            "a", [UserMessage(f"Question {index} " * 20), AssistantMessage(f"Answer {index} " * 20)]
        )
    client = ChatClient(
        create_mock_model(server.reply(Reply(*encode_response("Yes")))),
        advisors=[memory(store, max_messages=None)],
    )
    request = client.prompt("Hi").context(conversation_id="a")
    return lambda: request.call().content() == "Yes" and server.requests[-1].body.count(b'"role"') > size


def measure_cpu_seconds(case, size):
    with Server() as server:
        run_and_verify, samples = case(size, server), []
        for _ in range(3):
            start = time.process_time()
            assert run_and_verify(), case.__name__
            samples.append(time.process_time() - start)
    return min(samples)


def run_check(size, _seed):
    cases = {
        prepare_streamed_chunks: size,
        prepare_aggregated_chunks: size,
        prepare_large_event: 10 * size,
        prepare_tool_arguments: 10 * size,
    }
    lines = [""]
    for case, case_size in (cases | {prepare_history: size // 50}).items():
        small_seconds, large_seconds = (
            measure_cpu_seconds(case, case_size // 10),
            measure_cpu_seconds(case, case_size),
        )
        name, ratio = case.__name__.removeprefix("prepare_"), large_seconds / small_seconds
        lines.append(
            f"  {name}, size {case_size:,}: {large_seconds:.2f} s of CPU, {ratio:.1f}x for 10x the input"
        )
    return "\n".join(lines)
