"""The fluent client."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.client.results import CallResult, StreamSpec
    from reactive_chat.client.spec import ChatClient, RequestSpec
else:
    __getattr__, __dir__ = export_lazily(
        __name__, {"results": ["CallResult", "StreamSpec"], "spec": ["ChatClient", "RequestSpec"]}
    )

__all__ = ["CallResult", "ChatClient", "RequestSpec", "StreamSpec"]
