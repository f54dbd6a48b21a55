"""A model that calls tools, with failures on demand, and a shorthand for running a checkpointed batch."""

from reactive_chat import ChatClient, ServerError, ToolCall, batch
from reactive_chat.testing import FakeChatModel


class Agent:
    """Its model calls each tool once, and then answers with their results."""

    def __init__(self, *tools, arguments="{}", advisors=()):
        self.failure_count = 0
        self._calls = [ToolCall(f"c{n}", "function", t.__name__, arguments) for n, t in enumerate(tools)]
        self.model = FakeChatModel(self._build_reply)
        self.client = ChatClient(self.model, tools=tools, advisors=advisors)

    def _build_reply(self, prompt):
        if prompt.messages[-1].role != "tool":
            return self._calls
        if self.failure_count:
            self.failure_count -= 1
            return ServerError("503")
        return " ".join(message.text for message in prompt.messages[-len(self._calls) :])

    def stream(self, text, **context):
        return self.client.prompt(text).context(context).stream().chat_response()


def create_echo_model():
    return FakeChatModel(lambda prompt: f"{prompt.messages[-1].text}!")


def run_rows(items, fn, path, concurrency=16):
    return list(batch(items, fn, concurrency, checkpoint=path, progress=False))


def run_row(fn, path):
    (row,) = run_rows(["a"], fn, path)
    return row
