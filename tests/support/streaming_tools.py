"""Requests whose model calls streaming tools."""

from reactive_chat import ChatClient, ChatModel, ToolCall, Usage
from reactive_chat.testing import FakeChatModel
from reactive_chat.tools.function import as_tool


def build_client(*tools, advisors=(), wrap=lambda model: model):
    """The model calls each tool once, and answers "Done" to their results."""
    calls = [ToolCall(f"c{i}", "function", as_tool(t).spec.name, "{}") for i, t in enumerate(tools)]
    model = FakeChatModel(
        lambda prompt: [*(["Done"] if prompt.messages[-1].role == "tool" else calls), Usage(7, 3)]
    )
    return ChatClient(wrap(model), tools=tools, advisors=advisors)


def stream_chunks(*tools, **settings):
    return build_client(*tools, **settings).prompt("Go").stream().chat_response()


def list_event_data(chunks):
    return [event.data for chunk in chunks for event in chunk.tool_events]


def describe_messages(messages):
    return [(message.role, message.text) for message in messages]


class AgentModel(ChatModel):
    """A user's model that runs a tool loop of its own."""

    provider, name = "custom", "agent"

    def __init__(self, chunks):
        self.chunks = chunks

    def identity(self):
        return "agent"

    def stream(self, prompt, **options):
        return self.chunks
