"""Values are immutable, comparable and serializable. Prompts have several forms, and errors pickle."""

import copy
import json
import pickle
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from inspect import ismodule

import msgspec
import pydantic
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

import reactive_chat
from reactive_chat import (
    AssistantMessage,
    ChatError,
    ChatOptions,
    ChatResponse,
    ChatResponseMetadata,
    ConfigurationError,
    FinishReason,
    Generation,
    GenerationMetadata,
    InvalidDataError,
    Media,
    Message,
    Prompt,
    ProviderState,
    RateLimit,
    Reasoning,
    Refusal,
    SystemMessage,
    Text,
    Timeouts,
    Timing,
    ToolCall,
    ToolCallDelta,
    ToolMessage,
    ToolSpec,
    Usage,
    UserMessage,
)

DATA = {"list": [1, {"deep": [None, 0.5, "é\u2028"]}]}
STATE = ProviderState("origin", DATA)
CALL = ToolCall("1", "function", "f", '{"x": 1}', STATE)
IMAGE = Media("image/png", b"\x00\xff" * 5000)
RESULT = ToolMessage(["seen", IMAGE], "1", "f", is_error=True)
ASSISTANT_MESSAGE = AssistantMessage(
    [Reasoning("hm", STATE), "long " * 999, Refusal("no"), CALL, ToolCallDelta(1), STATE], DATA
)
METADATA = ChatResponseMetadata(
    "id", "m", Usage(5, 2), "p", DATA, RateLimit(1), Timing(0.1, 2), "r", "q", 4, DATA
)
GENERATION = Generation(
    ASSISTANT_MESSAGE, GenerationMetadata("stop", "end_turn", logprobs=[DATA], extras=DATA)
)
RESPONSE = ChatResponse([GENERATION], METADATA, [RESULT], [ASSISTANT_MESSAGE, RESULT])
OPTIONS = ChatOptions(
    0, stop=["x"], tools=[ToolSpec("f", "", DATA)], extra_body=DATA, timeouts=Timeouts(idle=None)
)
PROMPT = Prompt([SystemMessage("s"), UserMessage(["look", IMAGE]), ASSISTANT_MESSAGE, RESULT], OPTIONS)
VALUES = [STATE, CALL, IMAGE, METADATA, GENERATION, RESPONSE, ChatResponse(), Usage(0), OPTIONS, PROMPT]
each_value = pytest.mark.parametrize("value", [*VALUES, *PROMPT.messages], ids=lambda v: type(v).__name__)

scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
json_data = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)
usages = st.builds(Usage, *[st.none() | st.integers(0, 99)] * 2, cached_tokens=st.none() | st.integers(0, 9))


def assert_frozen(item):
    if hasattr(item, "to_dict"):
        for name in item.__struct_fields__:
            with pytest.raises(AttributeError):
                setattr(item, name, None)
            assert_frozen(getattr(item, name))
    elif isinstance(item, Mapping):
        for mutate in (lambda: item.__setitem__("k", 1), item.clear, item.popitem, lambda: item.update(k=1)):
            with pytest.raises(TypeError):
                mutate()
        assert_frozen(tuple(item.values()))
    elif isinstance(item, tuple):
        for element in item:
            assert_frozen(element)
    else:
        assert item in (None, msgspec.UNSET) or isinstance(item, (str, bytes, int, float))


@each_value
def test_every_copy_is_equal_and_deeply_immutable(value):
    value_type = type(value)
    copies = pickle.loads(pickle.dumps(value)), copy.deepcopy(value), value_type.from_json(value.to_json())
    for duplicate in (value, *copies, value_type.from_dict(value.to_dict())):
        assert (duplicate, hash(duplicate), type(duplicate)) == (value, hash(value), value_type)
        assert_frozen(duplicate)


@each_value
def test_to_dict_is_plain_versioned_json(value):
    assert value.to_dict() == json.loads(value.to_json())
    assert value.to_dict()["version"] == 1
    with pytest.raises(InvalidDataError, match="version 2"):
        type(value).from_dict(value.to_dict() | {"version": 2})


@each_value
def test_repr_is_short(value):
    assert repr(value).startswith(type(value).__name__ + "(")
    assert len(repr(value)) < 1000


def test_repr_omits_defaults_and_header_values():
    assert repr(ChatResponse([Generation(AssistantMessage("Hi"))])) == "ChatResponse(content='Hi')"
    assert "sk-secret" not in repr(Prompt.of("Hi", extra_headers={"authorization": "sk-secret"}))


def test_values_copy_their_mutable_arguments():
    data, parts = {"list": [1]}, ["a"]
    generations = [Generation(AssistantMessage(parts, data))]
    response = ChatResponse(generations)
    data["list"].append(2), parts.clear(), generations.clear(), response.to_dict()["generations"].clear()
    assert (response.text, response.result.output.properties) == ("a", {"list": [1]})
    assert UserMessage("a") != SystemMessage("a")


@given(st.text(), json_data)
def test_any_text_and_data_round_trip_through_json(text, data):
    response = ChatResponse([Generation(AssistantMessage(text, {"k": data}))], ChatResponseMetadata(raw=data))
    assert ChatResponse.from_json(response.to_json()) == response


@pytest.mark.parametrize(
    "text", ["", "{", "[]", b"\xff", '{"generations": 1}', '{"choices": []}', "[" * 100_000], ids=range(7)
)
def test_invalid_json_raises_invalid_data_error(text):
    with pytest.raises(InvalidDataError, match="Not a ChatResponse"):
        ChatResponse.from_json(text)


def test_derived_properties():
    assert (ASSISTANT_MESSAGE.reasoning, ASSISTANT_MESSAGE.refusal, ASSISTANT_MESSAGE.tool_calls) == (
        "hm",
        "no",
        (CALL,),
    )
    assert (RESPONSE.text, RESPONSE.result, ASSISTANT_MESSAGE.tool_call_deltas) == (
        "long " * 999,
        GENERATION,
        (ToolCallDelta(1),),
    )
    assert (ChatResponse().text, ChatResponse().result, AssistantMessage([CALL]).text) == ("", None, "")
    assert ChatResponse([Generation(ASSISTANT_MESSAGE, index=1)]).text == ""
    assert GENERATION.metadata.finish_reason is FinishReason.stop
    assert list(FinishReason) == ["stop", "length", "tool_calls", "content_filter", "cancelled", "other"]


@given(usages, usages)
def test_usage_addition_ignores_unknown_counts(first, second):
    assert first + second == second + first == sum([first, second]) + Usage()
    for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"):
        known_counts = [count for usage in (first, second) if (count := getattr(usage, name)) is not None]
        assert getattr(first + second, name) == (sum(known_counts) if known_counts else None)
    assert (first + Usage(estimated=True)).estimated


class SavedChat(pydantic.BaseModel):
    response: ChatResponse
    history: list[Message]
    usage: Usage | None = None


def test_values_are_pydantic_fields():
    saved = SavedChat(response=RESPONSE, history=PROMPT.messages)
    assert SavedChat.model_validate_json(saved.model_dump_json()) == SavedChat(**saved.model_dump()) == saved
    with pytest.raises(pydantic.ValidationError, match="Not a ChatResponse"):
        SavedChat(response={"generations": 1}, history=[])


def test_values_are_fastapi_fields_and_responses():
    app = FastAPI()

    @app.post("/")
    def get_response(saved: SavedChat) -> ChatResponse:
        return saved.response

    with TestClient(app) as client:
        response = client.post("/", json={"response": RESPONSE.to_dict(), "history": []})
        assert ChatResponse.from_json(response.content) == RESPONSE
        assert client.post("/", json={"response": {"generations": 1}, "history": []}).status_code == 422
        assert "SavedChat" in client.get("/openapi.json").json()["components"]["schemas"]


@pytest.mark.parametrize(
    ("prompt", "messages"),
    [
        ("{Hi}", [UserMessage("{Hi}")]),
        (UserMessage("Hi"), [UserMessage("Hi")]),
        ([{"role": "developer", "content": "s"}, "Hi"], [SystemMessage("s"), UserMessage("Hi")]),
        ({"role": "user", "content": [{"type": "text", "text": "a"}]}, [UserMessage([Text("a")])]),
        (
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE.as_url}}]},
            [UserMessage([IMAGE])],
        ),
        (
            [
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"id": "1", "function": {"name": "f"}}],
                },
                {"role": "tool", "content": "42", "tool_call_id": "1"},
            ],
            [AssistantMessage([ToolCall("1", "function", "f")]), ToolMessage("42", "1")],
        ),
        ([message.to_dict() for message in PROMPT.messages], PROMPT.messages),
        (PROMPT.to_dict()["messages"], PROMPT.messages),
    ],
    ids=["str", "message", "dicts", "parts", "image", "tool round", "to_dict", "part of a stored prompt"],
)
def test_each_prompt_form_converts_to_messages(prompt, messages):
    assert Prompt.of(prompt).messages == Prompt(prompt).messages == tuple(messages)


@pytest.mark.parametrize(
    ("build", "expected_message"),
    [
        (lambda: Prompt.of(42), "got int"),
        (lambda: Prompt.of([{"role": "usr", "content": "a"}]), "'user'"),
        (lambda: Prompt.of([{"role": "user"}]), "content"),
        (lambda: Prompt.of([{"role": "user", "content": "a", "images": ["x"]}]), "images"),
        (lambda: Prompt.of([{"role": "tool", "content": "a"}]), "tool_call_id"),
        (lambda: Prompt.of("Hi", temprature=1), "'temperature'"),
        (lambda: Prompt.of("Hi", max_tokens="9"), "max_tokens"),
        (lambda: Prompt.of("Hi", n=0), "option n"),
        (lambda: Prompt.of(Prompt("Hi", ChatOptions(max_tokens="9"))), "max_tokens"),
        (lambda: UserMessage(None), "NoneType"),
        (lambda: SystemMessage([IMAGE]), "Media"),
        (lambda: ToolCall("1", "f", "{}"), "function"),
        (lambda: Timeouts(idle=0), "idle"),
    ],
)
def test_invalid_input_error_names_the_cause(build, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        build()


def test_no_export_shares_its_name_with_a_module():
    """With Python 3.15's lazy imports, the module would shadow the export."""
    modules = [
        module_info.name for module_info in pkgutil.walk_packages(reactive_chat.__path__, "reactive_chat.")
    ]
    assert "reactive_chat.flux.runtime.executors" in modules
    for package, _, name in (module.rpartition(".") for module in modules):
        assert ismodule(getattr(import_module(package), name, reactive_chat)), f"{package}.{name}"


EXPORTS = [getattr(reactive_chat, name) for name in reactive_chat.__all__]


@pytest.mark.parametrize(
    "value_type", [e for e in EXPORTS if isinstance(e, type) and issubclass(e, Exception)]
)
def test_errors_pickle(value_type):
    error = value_type("No", provider="p", status=429, retryable=True, retry_after=1.5, partial=RESPONSE)
    duplicate = pickle.loads(pickle.dumps(error))
    assert isinstance(duplicate, ChatError)
    assert (type(duplicate), str(duplicate), vars(duplicate)) == (value_type, "No (p, HTTP 429)", vars(error))
