"""Test code that uses a model, with no network and no waiting."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.testing.fake import FakeChatModel
    from reactive_chat.testing.recording import record, replay
    from reactive_chat.testing.verifier import StepVerifier, verify
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "fake": ["FakeChatModel"],
            "recording": ["record", "replay"],
            "verifier": ["StepVerifier", "verify"],
        },
    )

__all__ = ["FakeChatModel", "StepVerifier", "record", "replay", "verify"]
