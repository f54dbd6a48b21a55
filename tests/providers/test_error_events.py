"""Only an error's own message is masked, so no other value may hold the provider's text."""

import pytest

from reactive_chat import ChatError
from tests.support.protocols import every_protocol, model_for, reply_in


@pytest.mark.parametrize("protocol", every_protocol(), ids=lambda item: item.PREFIX)
def test_an_error_event_is_absent_from_chunks_and_the_partial_response(server, protocol):
    server.reply(reply_in(protocol, *protocol.answer("a", "b", "c")[:-2], protocol.ERROR_EVENT))
    chunks = []
    with pytest.raises(ChatError, match="It broke") as caught:
        chunks.extend(model_for(protocol, server, retries=0).stream("Hi"))
    assert chunks
    assert [value for value in (*chunks, caught.value.partial) if "It broke" in value.to_json()] == []
