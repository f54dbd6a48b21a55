"""Wire protocols, and the interfaces that a provider plug-in implements.

A protocol has two parts, and neither performs I/O: a `Wire` encodes a prompt as a request, and a
`Decoder` converts response events to deltas. A `Vendor` binds a `Wire` to a name and a base URL.
"""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.providers.wire import Decoder, Deltas, Target, Vendor, Wire, WireRequest
else:
    __getattr__, __dir__ = export_lazily(
        __name__, {"wire": ["Decoder", "Deltas", "Target", "Vendor", "Wire", "WireRequest"]}
    )

__all__ = ["Decoder", "Deltas", "Target", "Vendor", "Wire", "WireRequest"]
