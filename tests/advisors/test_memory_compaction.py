"""`memory(compact_with=)`: what is sent, what is stored, and how the summarizer's requests are isolated."""

import asyncio
import json
import pickle
import re
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import pytest
from msgspec.structs import replace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from reactivex.subject import Subject

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ConfigurationError,
    ContextTooLongError,
    FinishReason,
    OverloadedError,
    Prompt,
    ToolCall,
    Usage,
    UserMessage,
    batch,
    tool,
)
from reactive_chat.advisors import budget, memory, meter, telemetry
from reactive_chat.domain.estimate import estimate_prompt
from reactive_chat.operators import guard_output, redact, stop_when
from reactive_chat.runs import RunManager
from reactive_chat.stores import History, InProcessStore, SQLiteStore
from reactive_chat.testing import FakeChatModel, record, replay
from tests.support.server import wait_until


class ListHistory(History):
    """A user's store, which counts the records that are read."""

    def __init__(self):
        self.records, self.read_count = {}, 0

    def conversations(self):
        return sorted(name for name, records in self.records.items() if records)

    def read_records(self, conversation, last):
        records = self.records.get(conversation, [])[-(last or 0) :]
        self.read_count += len(records)
        return records

    def append_record(self, conversation, record):
        self.records.setdefault(conversation, []).append(record)

    def replace_record(self, conversation, old, new):
        if is_found := old in (records := self.records.get(conversation, [])):
            records[(index := records.index(old)) : index + 1] = [new] if new else []
        return is_found

    def delete_records(self, conversation):
        self.records.pop(conversation, None)


def find_numbers(*messages):
    """Return the numbers of the questions that `messages` contain, as `q7` or in a range `q0..7`."""
    matches = re.findall(r"\bq(\d+)(?:\.\.(\d+))?", " ".join(message.text for message in messages))
    return [number for first, last in matches for number in range(int(first), int(last or first) + 1)]


def summarize_range(prompt):
    numbers = find_numbers(*prompt.messages)
    return f"q0..{numbers[-1]}" if numbers == list(range(len(numbers))) else "The input has a gap"


def get_time() -> str:
    return "noon"


def create_store(turn_count, store=None, answer="ok"):
    store = InProcessStore() if store is None else store
    for number in range(turn_count):
        store.add_turn("c", [UserMessage(f"q{number}"), AssistantMessage(answer)])
    return store


class Chat:
    def __init__(self, store, summarizer=None, model=None, outer=(), inner=(), tools=(), **window):
        self.model, self.summarizer = (
            model or FakeChatModel("ok"),
            summarizer or FakeChatModel(summarize_range),
        )
        advisor = memory(store, compact_with=self.summarizer, **(window or {"max_messages": 10}))
        client = ChatClient(self.model, system="Be brief.", advisors=[*outer, advisor, *inner], tools=tools)
        self.request = client.prompt().context(conversation_id="c")

    def send_question(self, text):
        """Return the messages that the model receives."""
        self.request.user(text).call()
        return self.model.prompts[-1].messages


@pytest.mark.parametrize("window", [{"max_messages": 20}, {"max_messages": None, "max_tokens": 150}])
def test_every_turn_is_sent_once_and_the_prefix_changes_in_steps(store, window):
    chat = Chat(store, **window)
    prompts = [chat.send_question(f"q{number}") for number in range(30)]
    for number, messages in enumerate(prompts):
        assert find_numbers(*messages) == list(range(number + 1))
        assert len(messages) - 1 <= (window["max_messages"] or 100)
        assert estimate_prompt(Prompt(messages)) <= window.get("max_tokens", 1000)
        assert [message.text for message in messages if message.role == "system"] == ["Be brief."]
    change_count = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(prompts))
    assert 0 < change_count == len(chat.summarizer.prompts) <= 5
    assert [m.text for m in store.messages("c")] == [text for n in range(30) for text in (f"q{n}", "ok")]
    assert store.conversations() == ["c"]


def test_a_long_import_is_summarized_in_pieces_and_later_turns_read_only_the_window():
    store = create_store(3000, ListHistory())
    chat = Chat(store)
    assert find_numbers(*chat.send_question("q3000")) == list(range(3001))
    assert max(map(estimate_prompt, chat.summarizer.prompts)) < 4200
    store.read_count = 0
    assert find_numbers(*chat.send_question("q3001")) == list(range(3002))
    assert store.read_count <= 64


def test_a_turn_that_exceeds_the_summarizers_context_is_split_without_loss():
    accepted = []

    def summarize(prompt):
        if estimate_prompt(prompt) > 1500:
            return ContextTooLongError("Too long")
        accepted.append(prompt.messages[-1].text)
        return "summary"

    chat = Chat(create_store(1, answer="字" * 10_000), FakeChatModel(summarize), max_tokens=500)
    assert "summary" in chat.send_question("q1")[1].text
    assert "".join(accepted).count("字") == 10_000


def test_a_new_store_object_uses_the_stored_summary(tmp_path):
    first = Chat(create_store(10, SQLiteStore(tmp_path / "db"))).send_question("q10")
    chat = Chat(SQLiteStore(tmp_path / "db"))
    assert chat.send_question("q11")[: len(first)] == first
    assert not chat.summarizer.prompts


def send_questions(path, count):
    chat = Chat(SQLiteStore(path), FakeChatModel(lambda prompt: f"count={count_questions(prompt)}"))
    for _ in range(count):
        chat.send_question("question")
    return count_questions(chat.model.prompts[-1])


def count_questions(prompt):
    text = " ".join(message.text for message in prompt.messages)
    return text.count("question") + sum(map(int, re.findall(r"count=(\d+)", text)))


@pytest.mark.slow
def test_concurrent_processes_summarize_each_turn_once(tmp_path):
    with ProcessPoolExecutor(3) as pool:
        list(pool.map(send_questions, [tmp_path / "db"] * 3, [60] * 3))
    assert send_questions(tmp_path / "db", 1) == 181


def test_memory_without_compaction_ignores_the_summary():
    Chat(store := create_store(10)).send_question("q10")
    client = ChatClient(model := FakeChatModel("ok"), advisors=[memory(store)])
    client.prompt("q11").context(conversation_id="c").call()
    assert len(model.prompts[0].messages) == 23


@pytest.mark.parametrize("summary", [{"version": 2, "text": "q0..99"}, "corrupt"])
def test_an_unreadable_summary_is_recomputed(summary):
    store = create_store(10)
    old = store.read_records("c", 1)[0]
    store.replace_record("c", old, json.dumps(json.loads(old) | {"summary": summary}).encode())
    assert find_numbers(*Chat(store).send_question("q10")) == list(range(11))


def test_deleting_or_editing_a_summarized_turn_invalidates_the_summary(store):
    chat = Chat(create_store(10, store))
    assert "q0..7" in chat.send_question("q10")[1].text
    assert [store.drop_last_turn("c")[0].text for _ in range(3)] == ["q10", "q9", "q8"]
    assert store.pending_calls("c") == ()
    store.replace_last_answer("c", "edited")
    assert [m.text for m in chat.send_question("q8")[-3:]] == ["q7", "edited", "q8"]
    for _ in range(6):
        store.drop_last_turn("c")
    assert find_numbers(*chat.send_question("q3")) == [0, 1, 2, 3]
    store.clear("c")
    assert store.conversations() == []
    assert len(chat.send_question("q0")) == 2


def test_a_conversation_that_is_cleared_during_compaction_stays_empty():
    store = create_store(10)
    chat = Chat(store, FakeChatModel(lambda _: store.delete_records("c") or "private"))
    assert [message.text for message in chat.send_question("new")] == ["Be brief.", "new"]
    assert b"private" not in b"".join(store.read_records("c", None))


def test_a_continued_turn_invalidates_a_summary_of_its_unfinished_state():
    store = InProcessStore()

    @tool(needs_approval=True)
    def refund() -> str:
        Chat(create_store(10, store), FakeChatModel("stale")).send_question("q10")
        return "refunded"

    chat = Chat(
        store,
        FakeChatModel("new"),
        FakeChatModel(ToolCall("1", "function", "refund", "{}"), "ok"),
        tools=[refund],
    )
    chat.send_question("Refund it")
    chat.request.approve("1").call()
    assert '"new"' in chat.send_question("q11")[1].text
    assert "refunded" in chat.summarizer.prompts[0].messages[-1].text


def test_concurrent_turns_store_one_summary(store):
    create_store(10, store)
    chats = [Chat(store, FakeChatModel(lambda _, n=n: (0.05, f"summary {n}"))) for n in range(4)]

    async def send_all():
        await asyncio.gather(*[chat.request.user("question").acall() for chat in chats])

    asyncio.run(send_all())
    assert len(store.turns("c")) == 14
    summaries = [json.loads(record).get("summary") for record in store.read_records("c", 14)[:8]]
    assert len(list(filter(None, summaries))) == 1
    assert all("summary " in chat.model.prompts[0].messages[1].text for chat in chats)


@pytest.mark.parametrize(
    "reply",
    [
        OverloadedError("Busy"),
        ContextTooLongError("Too long"),
        " ",
        ("cut", FinishReason.LENGTH),
        ("cut", ValueError()),
        ("long " * 500,),
    ],
)
def test_a_failed_summary_stores_nothing_and_is_retried_by_the_next_turn(reply, caplog):
    store = create_store(10)
    records = store.read_records("c", None)
    messages = Chat(store, FakeChatModel(reply), max_messages=10, max_tokens=500).send_question("q10")
    assert find_numbers(*messages) == [6, 7, 8, 9, 10]
    assert store.read_records("c", None)[:10] == records
    assert "Compaction failed" in caplog.text
    assert find_numbers(*Chat(store).send_question("q11")) == list(range(12))


def test_a_long_summary_displaces_turns_without_a_gap():
    summarizer = FakeChatModel(lambda prompt: (summarize_range(prompt) + " padding" * 120,))
    messages = Chat(create_store(60), summarizer, max_tokens=400).send_question("q60")
    assert find_numbers(*messages) == list(range(61))
    assert estimate_prompt(Prompt(messages)) <= 400


def test_a_question_that_fills_the_window_summarizes_nothing():
    chat = Chat(create_store(3), max_tokens=200)
    assert len(chat.send_question("word " * 500)) == 2
    assert not chat.summarizer.prompts


@pytest.mark.parametrize("position", ["outer", "inner"])
def test_the_summarizer_is_metered_and_traced(position):
    records, limit, exporter, provider = [], budget(tokens=10**6), InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    advisors = [telemetry(tracer_provider=provider), limit, meter(records.append)]
    summarizer = FakeChatModel(("summary", Usage(900, 100, 1000)), name="summarizer")
    chat = Chat(create_store(10), summarizer, FakeChatModel(("ok", Usage(9, 1, 10))), **{position: advisors})
    chunks = list(chat.request.user("q10").stream().chat_response())
    assert [record.model for record in records] == ["summarizer", "fake"]
    assert limit.spent().tokens == 1010
    assert {"chat summarizer", "chat fake"} <= {span.name for span in exporter.get_finished_spans()}
    assert {chunk.metadata.run_id for chunk in chunks} == {records[1].run_id} != {records[0].run_id}
    assert "".join(chunk.text for chunk in chunks) == "ok"


def test_the_summarizer_gets_no_tools_options_or_retrieved_text():
    def add_documents(request, next):
        messages = [*request.messages[:-1], f"retrieved {request.user_text}"]
        return next(request.with_messages(messages).with_system("retrieved").with_options(seed=1))

    chat = Chat(create_store(10), model=FakeChatModel('{"a": 1}'), inner=[add_documents], tools=[get_time])
    assert chat.request.user("q10").options(temperature=2).output(dict[str, int]).call().entity() == {"a": 1}
    (prompt,) = chat.summarizer.prompts
    assert prompt.options.given() == {"buffered": True}
    assert "retrieved" not in repr([message.text for message in prompt.messages])
    assert find_numbers(*chat.model.prompts[0].messages) == list(range(11))


def test_an_advisors_own_answer_is_not_stored_as_a_summary():
    store = create_store(10)
    Chat(store, inner=[lambda request, next: FakeChatModel("canned").stream("Hi")]).request.user("q10").call()
    assert b"summary" not in b"".join(store.read_records("c", None))


def mask_prompt(request, next):
    return next(request.with_messages([type(m)(m.text.replace("hunter2", "***")) for m in request.messages]))


def redact_answer(request, next):
    return next(request).pipe(redact(re.compile(r"\bhunter\d")))


@pytest.mark.parametrize(
    "advisors", [{"inner": [mask_prompt]}, {"inner": [redact_answer]}, {"outer": [redact_answer]}]
)
def test_masks_apply_to_the_summary(advisors):
    echo = FakeChatModel(lambda prompt: prompt.messages[-1].text)
    chat = Chat(store := create_store(10, answer="key:\nhunter2"), echo, **advisors)
    chat.send_question("q10")
    summary = json.loads(store.read_records("c", None)[7])["summary"]
    assert summary["version"] == 1
    assert "q7" in summary["text"] and "hunter2" not in summary["text"] + echo.prompts[0].messages[-1].text


@pytest.mark.parametrize("ending", ["dispose", "stop_when"])
def test_ending_the_turn_cancels_the_summarizer_and_stores_the_question(ending):
    store, records, signal, chunks = create_store(10), [], Subject(), []
    chat = Chat(store, FakeChatModel(("partial", 3600, "rest")), inner=[meter(records.append)])
    stream = chat.request.user("q10").stream().chat_response().pipe(stop_when(signal))
    subscription = stream.subscribe(chunks.append)
    wait_until(lambda: chat.summarizer.prompts)
    subscription.dispose() if ending == "dispose" else signal.on_next(None)
    wait_until(lambda: records)
    assert records[0].outcome == "cancelled"
    assert store.turns("c")[-1].status == "stopped"
    assert b"partial" not in b"".join(store.read_records("c", None))
    assert not chat.model.prompts and not any(chunk.text for chunk in chunks)


def test_stopping_a_run_cancels_the_summarizer():
    store, records, runs = create_store(10), [], RunManager()
    chat = Chat(store, FakeChatModel(("partial", 3600, "rest")), inner=[meter(records.append)])
    run_id = runs.start(chat.request.user("q10").stream().chat_response())
    wait_until(lambda: chat.summarizer.prompts)
    runs.stop(run_id)
    chunks = [event.chunk for event in runs.attach(run_id)]
    wait_until(lambda: records)
    assert sum(chunk.is_finishing for chunk in chunks) == 1 and not any(chunk.text for chunk in chunks)
    assert records[0].outcome == "cancelled"
    assert (store.turns("c")[-1].status, store.turns("c")[-1].run_id) == ("stopped", run_id)


def test_a_steering_message_during_compaction_reaches_only_the_turn():
    messages = Subject()

    def summarize(prompt):
        messages.on_next("Be formal")
        return summarize_range(prompt)

    chat = Chat(store := create_store(10), FakeChatModel(summarize))
    chat.request.user("q10").steer(messages).call()
    assert len(chat.summarizer.prompts) == 1
    assert find_numbers(*chat.model.prompts[-1].messages) == list(range(11))
    assert chat.model.prompts[-1].messages[-1].text == "Be formal"
    assert [m.text for m in store.turns("c")[-1].messages if m.role == "user"] == ["q10", "Be formal"]


def test_a_turn_that_another_process_summarizes_while_it_runs_is_stored_once():
    store = InProcessStore()

    def refund() -> str:
        (old,) = store.read_records("c", None)
        summarized = json.loads(old) | {"summary": {"version": 1, "text": "stale"}}
        store.replace_record("c", old, json.dumps(summarized).encode())
        create_store(1, store)
        return "refunded"

    call = ToolCall("1", "function", "refund", "{}")
    Chat(store, model=FakeChatModel(call, "ok"), tools=[refund]).send_question("Refund it")
    assert [json.loads(record).get("summary") for record in store.read_records("c", None)] == [None, None]


def test_an_output_guard_checks_only_the_answer():
    chat, checked = Chat(create_store(10)), []
    stream = chat.request.user("q10").stream().chat_response()
    chunks = list(stream.pipe(guard_output(lambda sentence: checked.append(sentence) or True)))
    assert checked == ["".join(chunk.text for chunk in chunks)] == ["ok"]


def test_a_checkpoint_replays_turns_without_requests(tmp_path):
    chat = Chat(store := InProcessStore())

    def run_batch():
        questions = [f"q{number}" for number in range(12)]
        rows = batch(
            questions,
            lambda text: chat.request.user(text).stream().content(),
            concurrency=1,
            checkpoint=tmp_path / "rows",
        )
        return (
            list(rows),
            len(chat.model.prompts),
            len(chat.summarizer.prompts),
            store.read_records("c", None),
        )

    (_, *expected), (results, *actual) = run_batch(), run_batch()
    assert find_numbers(*chat.model.prompts[-1].messages) == list(range(12))
    assert actual == expected
    assert all(result.resumed for result in results)


def test_a_recording_replays_the_summarizer(tmp_path):
    expected = Chat(create_store(10), record(FakeChatModel("first"), tmp_path / "r")).send_question("q10")
    assert Chat(create_store(10), replay(tmp_path / "r")).send_question("q10") == expected
    assert "first" in expected[1].text


def test_an_inner_advisor_may_add_tools():
    def add_tool(request, next):
        return next(replace(request, toolbox=replace(request.toolbox, tools=(tool(get_time),))))

    chat = Chat(create_store(10), inner=[add_tool])
    assert find_numbers(*chat.send_question("q10")) == list(range(11))
    assert not chat.summarizer.prompts[0].options.tools


def test_invalid_configurations_are_rejected():
    with pytest.raises(ConfigurationError, match="Expected a model"):
        memory(compact_with="openai:gpt-4o-mini")
    inner = memory()
    with pytest.raises(ConfigurationError, match="two memory"):
        Chat(create_store(10), inner=[inner]).send_question("q10")
    assert inner.store.conversations() == []


def test_the_advisor_can_be_pickled():
    advisor = pickle.loads(
        pickle.dumps(memory(create_store(10), max_messages=4, compact_with=FakeChatModel("short")))
    )
    model = FakeChatModel("ok")
    ChatClient(model, advisors=[advisor]).prompt("q10").context(conversation_id="c").call()
    assert "short" in model.prompts[0].messages[0].text
