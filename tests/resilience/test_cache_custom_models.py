"""`cached`: the key follows a custom model's code and settings."""

import asyncio
import pickle
from inspect import signature

import pytest

from reactive_chat import ChatModel, Flux, cached
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel


class Echo(ChatModel):
    def __init__(self, setting):
        self.setting, self.request_count = setting, 0

    def stream(self, prompt, **options):
        async def generate_chunks():
            await asyncio.sleep(0)
            self.request_count += 1
            async for chunk in FakeChatModel(repr(self.setting)).stream(prompt):
                yield chunk

        return Flux.from_async_iterable(generate_chunks())


@pytest.mark.parametrize(
    ("old", "new"), [(1, 2), (True, False), (["a"], ["b"]), ({"key": "a"}, {"key": "b"})]
)
def test_changed_attribute_is_a_miss_but_a_counter_is_ignored(old, new):
    echo = Echo(old)
    model = cached(echo, InProcessStore())
    assert [model.call("Hi").text for _ in range(2)] == [repr(old)] * 2
    echo.setting = new
    assert [model.call("Hi").text for _ in range(2)] == [repr(new)] * 2
    assert echo.request_count == 2


def test_redefined_stream_is_a_miss():
    store = InProcessStore()

    class Model(ChatModel):
        def stream(self, prompt, **options):
            return FakeChatModel("old").stream(prompt)

    assert cached(Model(), store).call("Hi").text == "old"

    class Model(ChatModel):
        def stream(self, prompt, **options):
            return FakeChatModel("new").stream(prompt)

    assert cached(Model(), store).call("Hi").text == "new"


def test_class_attributes_and_closures_separate_entries():
    def call_model(class_key, closure_key):
        class Model(ChatModel):
            api_key = class_key

            def stream(self, prompt, **options):
                return FakeChatModel(self.api_key + closure_key).stream(prompt)

        return cached(Model(), store).call("Hi").text

    store = InProcessStore()
    assert [call_model(*keys) for keys in ("aa", "ab", "ba")] == ["aa", "ab", "ba"]


def test_custom_model_keeps_its_signature_and_pickles():
    assert list(signature(Echo(1).stream).parameters) == ["prompt", "options"]
    assert pickle.loads(pickle.dumps(cached(Echo(7)))).call("Hi").text == "7"
