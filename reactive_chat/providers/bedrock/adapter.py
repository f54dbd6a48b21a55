"""The `Wire` for Amazon Bedrock's ConverseStream protocol."""

from urllib.parse import quote

from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.bedrock.decoder import EventDecoder
from reactive_chat.providers.bedrock.messages import get_publisher
from reactive_chat.providers.bedrock.regions import find_region, get_endpoint
from reactive_chat.providers.bedrock.request import OPTIONS, build_body
from reactive_chat.providers.profiles import get_profile
from reactive_chat.providers.wire import (
    Decoder,
    Deltas,
    Environment,
    Json,
    JsonMapping,
    Target,
    Vendor,
    Wire,
    WireRequest,
)
from reactive_chat.transport.framing.event_stream import EventStreamFramer


class Converse(Wire):
    options = OPTIONS | {"web_search"}
    framer = EventStreamFramer

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._path = f"/model/{quote(target.model, '')}/converse-stream"

    @classmethod
    def locate(cls, vendor: Vendor, model: str, base_url: str | None, environment: Environment) -> str | None:
        url = super().locate(vendor, model, base_url, environment)
        return url or get_endpoint(find_region("", model, environment))

    def encode(self, prompt: Prompt, workarounds: frozenset[str]) -> WireRequest:
        return WireRequest(self._path, build_body(self, prompt, workarounds))

    def encode_web_search(self) -> Json:
        if get_publisher(self.target.model) not in ("amazon", ""):  # An opaque ARN may name Nova.
            return super().encode_web_search()
        return {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}

    def enforces(self, schema: JsonMapping, *, with_tools: bool) -> bool:
        return schemas.can_claude_enforce(schema)

    def accepts_prefix(self, options: ChatOptions) -> bool:
        profile = get_profile(self.target.model)
        return profile.family in ("claude", "nova") and profile.accepts_prefix(options)

    def decoder(self, out: Deltas, body: JsonMapping) -> Decoder:
        return EventDecoder(out, self.target.origin, get_publisher(self.target.model))
