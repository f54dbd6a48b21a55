"""`DelegatingChatModel` and `ChatModel.default_options`."""

import pickle

import pytest

from reactive_chat import (
    ChatClient,
    ChatModel,
    ChatOptions,
    DelegatingChatModel,
    ToolCall,
    fallback,
    rate_limited,
)
from reactive_chat.testing import FakeChatModel


@pytest.mark.parametrize("wrap", [DelegatingChatModel, rate_limited, fallback])
def test_wrapper_forwards_default_options_and_attributes(wrap):
    model = FakeChatModel("Hello", temperature=0.5)
    wrapper = pickle.loads(pickle.dumps(wrap(model)))
    assert wrapper.call("Hi").text == "Hello"
    assert wrapper.default_options == ChatOptions(temperature=0.5)
    assert [prompt.options.temperature for prompt in wrapper.prompts] == [0.5]
    assert not hasattr(wrapper, "unknown_attribute")


def test_wrapper_has_the_identity_of_its_model():
    model = FakeChatModel("Hello", provider="acme", name="small")
    wrapper = DelegatingChatModel(model)
    assert (wrapper.provider, wrapper.name, wrapper.identity()) == ("acme", "small", model.identity())


def test_default_tool_choice_of_a_custom_model_forces_only_the_first_round():
    inner = FakeChatModel(ToolCall("1", "function", "get_time", "{}"), "Noon")

    class CustomModel(ChatModel):
        default_options = ChatOptions(tool_choice="required")

        def stream(self, prompt, **options):
            return inner.stream(prompt, **options)

    def get_time() -> str:
        return "12:00"

    assert ChatClient(CustomModel(), tools=[get_time]).prompt("Time?").call().content() == "Noon"
    assert [prompt.options.tool_choice for prompt in inner.prompts] == ["required", "auto"]
