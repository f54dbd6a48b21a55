"""`Flux` and its runtime: subscription context, demand, sinks, and the blocking and async bridges."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.flux import piping as piping
    from reactive_chat.flux.connectable import ConnectableFlux
    from reactive_chat.flux.flux import Flux
    from reactive_chat.flux.flux_sink import FluxSink
else:
    __getattr__, __dir__ = export_lazily(
        __name__, {"connectable": ["ConnectableFlux"], "flux": ["Flux"], "flux_sink": ["FluxSink"]}
    )

__all__ = ["ConnectableFlux", "Flux", "FluxSink"]
