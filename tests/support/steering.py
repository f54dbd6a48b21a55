"""A conversation whose model replies and tools send steering messages."""

import asyncio

from reactivex.subject import Subject

from reactive_chat import ChatClient, ToolCall, advisors, tool
from reactive_chat.stores import InProcessStore

NEVER = 3600
CALL = ToolCall("c1", "function", "look_up", "{}")


class Conversation:
    """A request with memory, whose `messages` subject steers it."""

    def __init__(self):
        self.messages, self.store = Subject(), InProcessStore()

    def create_request(self, model, *, outer=(), inner=(), chain=None, prompt="Q"):
        client = ChatClient(model, advisors=chain or [*outer, advisors.memory(self.store), *inner])
        return client.prompt(prompt).context(conversation_id="c").steer(self.messages)

    def steer_after(self, *steps, message="X"):
        """Return a reply that emits `steps`, steers, and never ends."""

        def reply(_):
            yield from (*steps, 0.001)
            self.messages.on_next(message)
            yield NEVER

        return reply

    def create_tool(self, action=lambda: None, **settings):
        async def look_up() -> str:
            """Steer while running."""
            self.messages.on_next("X")
            action()
            await asyncio.sleep(0.005)
            return "found"

        return tool(look_up, **settings)

    def get_turn(self):
        (turn,) = self.store.turns("c")
        return turn.status, describe(turn.messages)


def describe(messages):
    return [f"{message.role}: {message.text}" for message in messages]
