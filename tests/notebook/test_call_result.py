"""The display of the result of `call()`."""

from html import unescape

from IPython.core.formatters import DisplayFormatter

from reactive_chat import ChatClient
from reactive_chat.testing import FakeChatModel


def format_value(value):
    return DisplayFormatter().format(value)[0]


def test_a_call_displays_as_its_response():
    result = ChatClient(FakeChatModel("**Hi**")).prompt("Hi").call()
    assert format_value(result)["text/markdown"] == format_value(result.chat_response())["text/markdown"]


def test_typed_output_displays_as_indented_json():
    request = ChatClient(FakeChatModel('{"a":"*<b>*"}')).prompt("Hi").output(dict[str, str])
    bundle = format_value(request.call())
    assert (
        '{\n  "a": "*<b>*"\n}' in unescape(bundle["text/markdown"]) and "<b>" not in bundle["text/markdown"]
    )
    assert "0x" not in bundle["text/plain"]
