import json
import pickle
import time
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal, TypedDict

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, JsonValue

import reactive_chat as rc
from reactive_chat import ChatClient, FinishReason, ToolCall, Usage
from reactive_chat.advisors import memory
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import create_mock_model, encode_event
from tests.support.protocols import every_protocol, model_for, reply_in
from tests.support.server import HANG, Reply


class City(BaseModel):
    name: str


@dataclass
class CityDataclass:
    name: str


class CityDict(TypedDict):
    name: str


class CityStruct(msgspec.Struct):
    name: str


class Mood(Enum):
    GLAD = "glad"


OSLO = '{"name": "Oslo"}'
CALL = ToolCall("1", "function", "look", "{}")


def build_request(output_type, *replies, retries=0):
    return ChatClient(FakeChatModel(*replies)).prompt("Hi").output(output_type, retries=retries)


@pytest.mark.parametrize("output_type", [City, CityDataclass, CityDict, CityStruct])
@pytest.mark.parametrize("template", ["%s", "<think>[```</think>\n%s", "Here:\n```json\n%s\n```\nDone."])
def test_output_types_parse_with_any_preamble(output_type, template):
    oslo = output_type(name="Oslo")
    assert pickle.loads(pickle.dumps(build_request(output_type, template % OSLO))).call().entity() == oslo
    for text in (f"[{OSLO}]", f'{{"value": [{OSLO}]}}'):
        stream = build_request(list[output_type], template % text).stream()
        assert list(stream.items()) == stream.entity().run() == [oslo]


@pytest.mark.parametrize("text", ["glad", '"glad"', '{"value": "glad"}', "```\nglad\n```"])
def test_enum_and_literal_accept_bare_quoted_or_wrapped_values(text):
    assert build_request(Mood, text).call().entity() is Mood.GLAD
    assert build_request(Literal["glad", "sad"], text).stream().partials().run() == "glad"


@pytest.mark.parametrize("protocol", every_protocol(), ids=lambda protocol: protocol.PREFIX)
def test_native_schema_is_used_where_supported(server, protocol):
    request = ChatClient(model_for(protocol, server)).prompt("Hi")
    server.reply(reply_in(protocol, protocol.answer('{"value": [', OSLO, "]}")))
    assert request.output(list[City]).call().entity() == [City(name="Oslo")]
    protocol.check_request(server.requests[0])
    assert b"properties" in server.requests[0].body and b"JSON only" not in server.requests[0].body
    server.reply(reply_in(protocol, protocol.answer('{"a": 1}')))
    assert request.output(dict[str, int]).call().entity() == {"a": 1}
    assert (b"JSON only" in server.requests[1].body) == (protocol.PREFIX not in ("ollama", "gemini"))


def test_each_fallback_model_selects_its_own_output_mode(server):
    class CustomModel(rc.ChatModel):
        def stream(self, prompt, **options):
            return inner.stream(prompt)

    inner, first = FakeChatModel(OSLO), FakeChatModel(rc.ServerError)
    server.reply(Reply(b"{}", status=500))
    second = rc.chat_model("deepseek:x", base_url=server.url, api_key="key", retries=0)
    request = (
        ChatClient(rc.fallback(first, second, CustomModel()), system="Be brief.").prompt("Hi").output(City)
    )
    assert request.call().entity().name == "Oslo"
    assert first.prompts[0].options.output_schema and first.prompts[0].messages[0].text == "Be brief."
    system = server.requests[0].json["messages"][0]["content"]
    assert system.startswith("Be brief.") and '"name"' in system
    assert inner.prompts[0].messages[0].text == system and not inner.prompts[0].options.output_schema


@pytest.mark.parametrize(
    ("reply", "error", "text", "requests"),
    [
        ((rc.Refusal("No."),), rc.OutputRefusedError, "No.", 1),
        (("[1", FinishReason.CONTENT_FILTER), rc.OutputRefusedError, "[1", 1),
        (("[1", FinishReason.LENGTH), rc.OutputCutOffError, "[1", 1),
        *[(t, rc.InvalidOutputError, t, 3) for t in ("", "[1,,2]", '[1, "a"]', "[1", "[1] [2]", "[" * 9999)],
    ],
    ids=lambda item: str(item)[:12],
)
def test_failures_have_distinct_types_and_include_the_text(reply, error, text, requests):
    model = FakeChatModel(reply)
    stream = ChatClient(model).prompt("Hi").output(list[int], retries=2).stream()
    for view in (stream.entity(), stream.items(), stream.partials()):
        with pytest.raises(error) as exc_info:
            list(view)
        assert pickle.loads(pickle.dumps(exc_info.value)).text == text
    assert len(model.prompts) == requests + 2


def test_output_retry_is_one_run_and_repeats_no_tool():
    def look() -> str:
        executions.append(1)
        return "Oslo"

    def spy(request, next):
        return next(request).pipe(rc.operators.on_end(endings.append))

    executions, endings = [], []
    model = FakeChatModel(("Wait", CALL, Usage(1, 1)), ("{}", Usage(10, 10)), (OSLO, Usage(100, 100)))
    result = ChatClient(model, tools=[look], advisors=[spy]).prompt("Hi").output(City).call()
    assert result.entity().name == "Oslo" and executions == [1]
    assert [message.text for message in result.chat_response().messages] == ["Wait", "Oslo", OSLO]
    assert (
        [ending.usage.total_tokens for ending in endings]
        == [result.chat_response().metadata.usage.total_tokens]
        == [222]
    )
    assert "name: Field required" in model.prompts[2].messages[-1].text


def test_only_the_last_round_gives_items():
    def look() -> str:
        return "2"

    assert list(build_request(list[int], ("[1]", CALL), "[2]").tools(look).stream().items()) == [2]
    assert build_request(list[int], ("[1]", CALL), "[2]").tools(look).stream().partials().run() == [2]
    result = build_request(City, CALL, retries=1).tools(rc.tool(needs_approval=True)(look)).call()
    with pytest.raises(rc.PendingCallsError, match="look"):
        result.entity()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.text('"\\[]{},` é\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"]a'), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(JSON, max_size=4),
    st.booleans(),
    st.sampled_from(["%s", "<think>[</think>```json\n%s```"]),
    st.data(),
)
def test_chunk_boundaries_do_not_affect_values(values, wrapped, template, data):
    text = template % json.dumps({"value": values} if wrapped else values)
    boundaries = sorted(data.draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
    for pieces in (tuple(text[a:b] for a, b in zip(boundaries, boundaries[1:], strict=False)), tuple(text)):  # noqa: RUF007
        stream = build_request(list[JsonValue], pieces).stream()
        assert list(stream.items()) == stream.partials().run() == values


def test_partials_are_incremental_and_throttled():
    assert list(build_request(City, ('{"na', 'me": "Os', 'lo"}')).stream().partials()) == [
        {},
        {"name": "Os"},
        {"name": "Oslo"},
    ]
    sizes = [
        len(p["name"])
        for p in build_request(City, ('{"name": "', *["x" * 500] * 2000, '"}')).stream().partials()
    ]
    assert sizes[-1] == 1_000_000 and sum(sizes) < 11_000_000


def test_items_stream_early_and_a_slow_consumer_pauses_the_socket(server):
    def generate_events():
        yield encode_event("[")
        while True:
            yield encode_event(f'"{"x" * 2000}",' * 5)

    server.reply(Reply(encode_event("[" + OSLO), HANG), Reply(generate_events()))
    request = ChatClient(create_mock_model(server)).prompt("Hi")
    assert next(iter(request.output(list[City]).stream().items())).name == "Oslo"
    for _ in request.output(list[str]).stream().items():
        time.sleep(0.7)
        sent = server.requests[1].bytes_sent
        time.sleep(0.3)
        assert server.requests[1].bytes_sent == sent
        break


def test_misuse_and_deep_nesting_name_the_cause():
    with pytest.raises(rc.InvalidOutputError, match="128 levels"):
        list(build_request(list[JsonValue], "[" * 129 + "]" * 129).stream().items())
    with pytest.raises(rc.ConfigurationError, match=r"requires \.output\(list"):
        build_request(City, OSLO).stream().items()
    with pytest.raises(rc.ConfigurationError, match="requires a type"):
        build_request({"type": "object"}, OSLO)
    with pytest.raises(rc.ConfigurationError, match=r"\.output"):
        ChatClient(FakeChatModel(OSLO)).prompt("Hi").call().entity()


type Cities = list[City]
type Second[A, B] = B
type Many[T] = list[T]
type WithDefault[T = City] = list[T]
type Positive = Annotated[int, Field(gt=0)]


@pytest.mark.parametrize(
    "output_type",
    [Cities, WithDefault, Many[City], Second[int, Many[City]], Annotated[Cities, Field(max_length=1)]],
    ids=str,
)
def test_an_alias_of_a_list_has_items(output_type):
    assert list(build_request(output_type, f"[{OSLO}]").stream().items()) == [City(name="Oslo")]


def test_alias_parameterizes_a_generic_model():
    class Box[T](BaseModel):
        content: T

    type Boxes[T] = list[Box[T] | None]

    assert build_request(Boxes[City], f'[{{"content": {OSLO}}}]').stream().items().run().content == City(
        name="Oslo"
    )
    with pytest.raises(rc.InvalidOutputError):
        build_request(Boxes[int], '[{"content": "many"}]').stream().items().run()


def test_a_type_that_is_missing_at_run_time_is_named():
    type Prices = list[Price]  # noqa: F821

    class Priced(msgspec.Struct):
        price: Price  # noqa: F821

    for output_type in (Prices, Priced):
        with pytest.raises(rc.ConfigurationError, match="'Price' is not defined"):
            build_request(output_type, "[]")


def test_pydantic_constraint_inside_a_struct_is_rejected():
    class Aliased(msgspec.Struct):
        count: Positive

    class Generic[T](msgspec.Struct):
        count: Annotated[int, Field(gt=0)]
        rest: T

    for output_type in (Aliased, Many[Aliased], Generic[str]):
        with pytest.raises(rc.ConfigurationError, match="cannot be mixed"):
            build_request(output_type, '{"count": -1, "rest": ""}')


class Tree(BaseModel):
    name: str
    children: list[Tree] = []


class Branch(msgspec.Struct, rename="camel"):
    sub_branches: list[Branch] = []


class Trip(BaseModel):
    start: City = Field(alias="from", description="Where it starts")
    mood: Mood = Mood.GLAD
    note: str | None = None
    days: int = Field(1, ge=1)


class Scores(BaseModel):
    by_name: dict[str, int]


@pytest.mark.parametrize("protocol", every_protocol(), ids=lambda protocol: protocol.PREFIX)
def test_complex_types_on_every_protocol(server, protocol):
    is_claude, accepts_any_schema = (
        protocol.PREFIX in ("anthropic", "bedrock"),
        protocol.PREFIX in ("ollama", "gemini"),
    )
    for text, entity, in_prompt in [
        (f'{{"from": {OSLO}, "note": null}}', Trip(**{"from": City(name="Oslo")}), False),
        (f'{{"name": "a", "children": [{OSLO}]}}', Tree(name="a", children=[Tree(name="Oslo")]), is_claude),
        ('{"subBranches": [{}]}', Branch([Branch()]), is_claude),
        ('{"by_name": {"a": 1}}', Scores(by_name={"a": 1}), not accepts_any_schema),
    ]:
        server.reply(reply_in(protocol, protocol.answer(text)))
        request = ChatClient(model_for(protocol, server)).prompt("Hi").output(type(entity))
        assert request.call().entity() == entity
        protocol.check_request(server.requests[-1])
        assert (b"JSON only" in server.requests[-1].body) == in_prompt


def test_rejected_schema_falls_back_to_prompt_mode_and_is_cached(server):
    def build_rejection(message="'response_format' of type 'json_schema' is not supported with this model"):
        return Reply(json.dumps({"error": {"message": message}}).encode(), status=400)

    answer = encode_event(OSLO) + encode_event(finish="stop") + b"data: [DONE]\n\n"
    server.reply(
        build_rejection(), Reply(answer), Reply(answer), build_rejection(), build_rejection("Bad seed")
    )
    request = ChatClient(create_mock_model(server)).prompt("Hi").output(City)
    assert request.stream().partials().run() == request.call().entity().model_dump() == {"name": "Oslo"}
    for refused in (request.options(output_mode="native"), request.output(CityDataclass)):
        with pytest.raises(rc.BadRequestError):
            refused.call()
    assert [b"JSON only" in r.body for r in server.requests] == [False, True, True, False, False]
    assert ["response_format" in r.json for r in server.requests] == [True, False, False, True, True]


def test_model_default_options_apply():
    def look() -> str:
        return "Oslo"

    model = FakeChatModel(CALL, OSLO, output_mode="prompt", tool_choice="required")
    assert ChatClient(model, tools=[look]).prompt("Hi").output(City).call().entity().name == "Oslo"
    assert "JSON only" in model.prompts[0].messages[0].text
    assert [prompt.options.tool_choice for prompt in model.prompts] == ["required", "auto"]


def test_constraints_and_text_are_never_silently_dropped():
    class Constrained(msgspec.Struct):
        age: Annotated[int, Field(ge=0)]

    with pytest.raises(rc.ConfigurationError, match="mixed with pydantic"):
        build_request(list[Constrained], "[]")
    with pytest.raises(rc.InvalidOutputError):
        build_request(str, "Run ```sh\nls\n``` and wait.").call().entity()

    class Lenient(BaseModel):
        name: str | None = None

    with pytest.raises(rc.InvalidOutputError, match="repeats the schema"):
        build_request(Lenient, f'{{"type": "object", "properties": {OSLO}}}').call().entity()


@pytest.mark.parametrize("wrap", [rc.fallback, lambda *models: rc.hedge(*models, after=5)])
def test_output_retry_with_memory_in_a_batch(wrap):
    model = FakeChatModel(("{}", Usage(1, 1)), (OSLO, Usage(10, 10)))
    client = ChatClient(wrap(FakeChatModel(rc.ServerError), model), advisors=[memory()])
    request = client.prompt().context(conversation_id="a")
    (result,) = rc.batch(["Hi"], lambda text: request.user(text).output(City).stream().entity())
    assert (result.value, result.error, result.usage.total_tokens) == (City(name="Oslo"), None, 22)
    request.user("More").call()
    assert [message.text for message in model.prompts[-1].messages] == ["Hi", OSLO, "More"]
