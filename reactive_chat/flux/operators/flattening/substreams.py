"""Tells a flattening operator that an inner stream is fed by that operator's own source.

Such a group or window ends only if the source continues. So the operator must not hold the source's
barriers for it, nor count it toward a bound that the caller did not choose. The source's error must not
overtake its queued items.
"""

from typing import TYPE_CHECKING

from reactive_chat.flux.context import ContextKey, SubscriptionContext

if TYPE_CHECKING:
    from reactive_chat.flux.operators.flattening._flattener import InnerSubscription

FLATTENERS = ContextKey[tuple[object, ...]]("flatteners", ())
"""The downstream operators whose source this subscription is part of."""
INNER_STREAMS = ContextKey[tuple["InnerSubscription", ...]]("inner_streams", ())
"""The inner streams that this subscription is part of."""


def find_inner_streams(outer: SubscriptionContext, inner: SubscriptionContext) -> list[InnerSubscription]:
    """The readers of a group that was subscribed to with `inner`, and the stream of groups with `outer`."""
    return [stream for stream in inner.get(INNER_STREAMS) if stream.owner in outer.get(FLATTENERS)]
