"""One module per wire protocol, found by its file name. A module defines:

MODEL                  our spec for `chat_model`
BASE_PATH              the path of our `base_url`
HEADERS                the response's headers, as a dict
encode_events(tokens)  three lists of framed events: the opening ones, one per token, the closing ones
PEERS                  a list of `clients.Client`

A peer imports its library inside its own function, so that no process pays for another's imports.
So does `encode_events`, since `tests.support` imports reactive_chat.
The server ignores the request path.
"""

import importlib
import pkgutil


def list_names():
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load_protocol(name):
    return importlib.import_module(f"{__name__}.{name}")
