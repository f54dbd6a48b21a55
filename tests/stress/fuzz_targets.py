"""Each target is a function that parses bytes, with its seed inputs.

The library is imported inside the functions, so that the fuzzer can instrument it.
"""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from tests.stress.request_seeds import REQUEST_SEEDS
from tests.support.server import wait_until


def create_protocol_target(name, _directory):
    """Return a parse function and its seed inputs. It uses no socket, which would be 100x slower."""
    from reactive_chat import ChatResponseMetadata, Prompt, chat_model
    from reactive_chat.execution.assembler import Assembler
    from reactive_chat.execution.response_parser import ResponseParser
    from tests.support import recordings
    from tests.support.protocols import every_protocol

    [protocol] = [module for module in every_protocol() if module.__name__.endswith(f".{name}")]
    model = chat_model(f"{protocol.PREFIX}:m", base_url="http://127.0.0.1", api_key="k")
    request = model._wire.encode(Prompt.of("Hi"), frozenset()).body

    def read(data):
        assembler = Assembler(ChatResponseMetadata(), float, 1)
        parser = ResponseParser(
            type(model._wire).framer(),
            model._wire.decoder(assembler, request),
            assembler,
            raw=len(data) % 5 == 0,
        )
        try:
            for chunk in recordings.split_randomly(data, 2000, len(data)):
                assembler.ended or parser.decode(parser.framer.feed(chunk))
            parser.close(None)
            assembler.close()
        finally:
            assembler.get_usage()
            assert_deserializable(assembler.snapshot().to_json())

    synthetic = (
        protocol.answer("a", "b"),
        protocol.tool_answer(("1", "f", '{"a": 1}')),
        [protocol.ERROR_EVENT],
    )
    recorded = recordings.ROOT.glob(f"{name.replace('_', '-')}/*.body")
    return read, [
        *map(b"".join, synthetic),
        *(path.read_bytes() for path in recorded if path.stat().st_size < 8000),
    ]


def assert_deserializable(text):
    from reactive_chat import ChatError, ChatResponse

    try:
        ChatResponse.from_json(text)
    except ChatError as error:
        raise AssertionError("ChatResponse.from_json() rejected the output of to_json()") from error


def create_storage_target(name, directory):
    from reactive_chat import ChatClient, ChatResponse, Reasoning, ToolCall, batch
    from reactive_chat.advisors import budget, memory
    from reactive_chat.providers.error_parsing import parse_error_body
    from reactive_chat.stores import InProcessStore, SQLiteStore
    from reactive_chat.testing import FakeChatModel, record, replay

    def look_up(city: str = "") -> str:
        return "Seen"

    path, store = Path(directory) / "file", InProcessStore()
    model = FakeChatModel((Reasoning("Hm"), ToolCall("1", "function", "look_up", "{}")), "Hello there")
    client = ChatClient(record(model, path), tools=[look_up], advisors=[memory(store)])
    response = client.prompt("Hi").context(conversation_id="a").call().chat_response()

    def read_error_body(data):
        raise parse_error_body(data, 429, {})

    def read_turn(data):
        store.delete_records("a")
        store.append_record("a", data)
        [message.text for message in store.messages("a")]

    def read_recording(data):
        path.write_bytes(data)
        replay(path)

    def read_checkpoint(data):
        path.write_bytes(data)
        for row in batch(["Hi"], model.stream, checkpoint=path, progress=False):
            if row.error:
                raise row.error

    def read_ledger(data):
        with closing(sqlite3.connect(ledger)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute("REPLACE INTO ledger_holds SELECT book, key, 'r', ? FROM ledger_accounts", [data])
            db.execute(
                "UPDATE ledger_counts SET count = ? WHERE name = 'tokens'", [data if len(data) < 9 else 1]
            )
        limit.report()

    if name == "checkpoint":
        read_checkpoint(b"")
        return read_checkpoint, [path.read_bytes()]
    if name == "ledger":
        limit = budget(tokens=10_000, store=SQLiteStore(ledger := Path(directory) / "ledger"))
        ChatClient(model, advisors=[limit]).prompt("Hi").call()
        rate = {"prompt": 1, "each": 1}
        reservation = {"model": "m", "expires": 0, "least": 1, "most": 9} | dict.fromkeys(
            ["charge", "tokens", "cost"], rate
        )
        return read_ledger, [json.dumps([reservation, 9]).encode()]
    error = {"message": "Wait 2s", "code": 429, "type": "rate_limit", "details": [{"retryDelay": "2s"}]}
    return {
        "error": (read_error_body, [json.dumps({"error": error}).encode()]),
        "response": (lambda data: repr(ChatResponse.from_json(data)), [response.to_json().encode()]),
        "turn": (read_turn, store.read_records("a", None)),
        "recording": (read_recording, [path.read_bytes()]),
    }[name]


def create_request_target(name, _directory):
    """A body that is accepted must also be applied and encoded for a provider, or be refused."""
    from starlette.exceptions import HTTPException

    from reactive_chat import ChatClient, Prompt, ToolSpec, chat_model, web
    from reactive_chat.advisors import memory
    from reactive_chat.domain.errors import UnsupportedMediaError
    from reactive_chat.testing import FakeChatModel

    parse, model = getattr(web, f"parse_{name}"), FakeChatModel("Hi")
    spec = ChatClient(model, tools=[ToolSpec("locate")]).prompt()
    wire = chat_model("openai:m", base_url="http://127.0.0.1", api_key="k")._wire

    def read(data):
        statuses = {400}
        try:
            request = parse(data, media_hosts=["cdn.example"])
            statuses.add(409)  # The store has no pending call.
            with_memory = spec.advisors(memory()).context(conversation_id=request.chat_id)
            applied = request.apply(with_memory if len(data) % 2 else spec, client_tools=True)
            assert all(message.role != "system" for message in applied._messages)
            with suppress(UnsupportedMediaError):  # A response sends it as a 400.
                wire.encode(Prompt(applied._messages, applied._options), frozenset())
        except HTTPException as error:
            assert error.status_code in statuses and not error.detail.startswith(":"), error
            error.detail.encode()
        except Exception as error:  # Also a ChatError, which would be a 500.
            raise AssertionError(f"parse_{name} did not answer with a 400") from error

    return read, [json.dumps(body).encode() for body in REQUEST_SEEDS[name]]


def create_run_log_target(name, _directory):
    """The input is one JSON document on each line: a run's entries, its commands, or its error."""
    from msgspec.structs import replace
    from starlette.exceptions import HTTPException

    from reactive_chat import ChatClient, ChatError, Reasoning, ServerError, ToolCall
    from reactive_chat.runs import RunManager
    from reactive_chat.stores import InProcessStore, ReadRequest
    from reactive_chat.testing import FakeChatModel

    class Store(InProcessStore):
        fields = None

        def read_runs(self, requests):
            snapshots = super().read_runs(requests)
            return [replace(snapshot, **self.fields) for snapshot in snapshots] if self.fields else snapshots

    def look_up() -> str:
        return "Seen"

    store = Store()
    first_reply = Reasoning("Hm"), ToolCall("1", "function", "look_up", "{}")
    model = FakeChatModel(first_reply, ("Hello", 60), ("Hi", " there", ServerError("Down", status=503)))
    runs = RunManager(store)
    run_id = runs.start(ChatClient(model, tools=[look_up]).prompt("Hi").stream().chat_response())
    runs.attach(run_id).filter(lambda event: event.chunk.text == "Hello").take(1).run()
    runs.steer(run_id, "Shorter")
    with suppress(ServerError):
        runs.attach(run_id).run()
    [snapshot] = store.read_runs([ReadRequest(run_id, limit=100, commands_after=0)])
    command = (
        b'{"version":1,"type":"steer","id":"a","message":%b}'
        % model.prompts[0].messages[0].to_json().encode()
    )

    def read_log(**fields):
        store.fields = fields
        with suppress(HTTPException):
            for event in runs.attach(run_id):
                assert_deserializable(event.chunk.to_json())

    def read_entries(data):
        entries = data.split(b"\n")[:50]
        read_log(entries=entries, entry_count=len(entries))

    def read_error(data):
        try:
            read_log(error=data, entries=(), entry_count=0)
        except (
            Exception
        ) as error:  # A stored error can have any class, but not that of a fault in reading it.
            assert isinstance(error, ChatError) or type(error).__name__.encode() in data, repr(error)
            str(error).encode()

    def read_commands(data):
        store.fields = {"commands": data.split(b"\n")}
        runs.stop(run_id)
        runs.steer(run_id, "Again")

    http_error = snapshot.error[:-1] + b',"http":[409,"Busy",{"a":"b"}]}'
    return {
        "run_entries": (read_entries, [b"\n".join(snapshot.entries)]),
        "run_error": (read_error, [snapshot.error, http_error]),
        "run_commands": (read_commands, [b"\n".join([command, b'{"version":1,"type":"accepted","id":"a"}'])]),
    }[name]


def create_cache_target(_name, _directory):
    """An entry gives the stored answer or a miss. A second line is stored with a valid checksum."""
    from reactive_chat import Reasoning, ToolCall, cached
    from reactive_chat.execution.content_key import digest_parts
    from reactive_chat.stores import InProcessStore
    from reactive_chat.testing import FakeChatModel

    class Store(InProcessStore):
        entry = response = None

        def write_response(self, key, entry, ttl):
            self.entry = self.entry or entry

        def read_response(self, key):
            if self.response is None:
                return self.entry
            checksum = digest_parts(key, 1.0, msgspec.Raw(self.response))[:16].hex().encode()
            return b'{"version":1,"stored_at":1.0,"response":%b,"checksum":"%b"}' % (self.response, checksum)

    answer = Reasoning("Hm"), "Hello", ToolCall("1", "function", "look_up", "{}")
    model = cached(FakeChatModel(answer), store := Store())
    response = model.call("Hi")
    wait_until(lambda: store.entry)

    def read(data):
        store.entry, separator, response = data.partition(b"\n")
        store.response = response if separator else None
        result = model.call("Hi")
        assert separator or result.text == "Hello"
        assert_deserializable(result.to_json())
        return result

    seeds = [store.entry, b"\n" + response.to_json().encode()]
    assert all(read(seed).metadata.is_cached for seed in seeds)
    return read, seeds


def create_summary_target(_name, _directory):
    """The input replaces the record that has a conversation's summary."""
    from reactive_chat import ChatClient
    from reactive_chat.advisors import memory
    from reactive_chat.stores import InProcessStore
    from reactive_chat.testing import FakeChatModel

    store = InProcessStore()
    advisor = memory(store, max_messages=6, compact_with=FakeChatModel("Summary"))
    client = ChatClient(FakeChatModel("Hello"), advisors=[advisor])
    request = client.prompt("Hi").context(conversation_id="a")
    for _ in range(4):
        request.call()
    wait_until(lambda: any(b'"summary"' in record for record in store.read_records("a", None)))

    def read(data):
        store.delete_records("a")
        store.append_record("a", data)
        assert request.call().content() == "Hello"

    return read, [record for record in store.read_records("a", None) if b'"summary"' in record]


TARGETS = {
    name: create_target
    for create_target, names in {
        create_protocol_target: "openai_chat openai_responses anthropic gemini bedrock ollama dashscope",
        create_storage_target: "error response turn ledger recording checkpoint",
        create_run_log_target: "run_entries run_error run_commands",
        create_cache_target: "cache_entry",
        create_summary_target: "summary",
        create_request_target: "ai_sdk_request ag_ui_request",
    }.items()
    for name in names.split()
}
