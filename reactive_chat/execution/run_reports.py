"""The context keys through which a subscriber learns what a stream's items may not show."""

from collections.abc import Callable
from typing import Any

from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux.context import ContextKey

OUTPUT_TYPES = ContextKey[dict[int, Any] | None]("output_types", None)
"""Each upstream `entity()` adds its output type, by id, since a type need not be hashable."""
CACHE_HIT_LISTENERS = ContextKey[tuple[Callable[[ChatResponse], None], ...]]("cache_hit_listeners", ())
"""Each is called with the chunks of a cache hit, which no meter sees."""
