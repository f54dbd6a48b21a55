"""Fixtures for each wire protocol, so that one suite can run over all of them. Each module defines:

PREFIX, URL_ENDING, CONTENT_TYPE
answer(*texts)          the events of a complete response: 5 prompt tokens, and 1 completion token per text
ENDS_AT                 the number of trailing events that can be dropped without a truncation error
tool_answer(*calls)     reasoning with SECRET in its opaque state, then the calls (id, name, arguments)
ERROR_EVENT             an in-stream error event with the message "It broke"
check_request(request)  asserts that the official SDK's types and the provider's rules accept `request`
results(request)        the text of each tool result in `request`
"""

import importlib
import pkgutil

from reactive_chat import chat_model
from tests.support.server import Reply


def every_protocol():
    return [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]


def model_for(protocol, server, **options):
    base_url = server.url + protocol.URL_ENDING
    return chat_model(f"{protocol.PREFIX}:some-model", base_url=base_url, api_key="sk-test-key", **options)


def reply_in(protocol, *steps, **settings):
    return Reply(*steps, content_type=protocol.CONTENT_TYPE, **settings)
