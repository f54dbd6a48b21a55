"""Operators for `pipe`. They work on any `Observable[ChatResponse]`, hand-made ones included."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily
from reactive_chat.flux.operators import combining, flattening, multicasting, windowing
from reactive_chat.flux.operators.lookup import find_operator

if TYPE_CHECKING:
    from reactive_chat.flux.operators.combining import *  # noqa: F403
    from reactive_chat.flux.operators.flattening import *  # noqa: F403
    from reactive_chat.flux.operators.multicasting import *  # noqa: F403
    from reactive_chat.flux.operators.windowing import *  # noqa: F403
    from reactive_chat.operators._aggregate import aggregate, aggregate_each
    from reactive_chat.operators._coalesce import coalesce
    from reactive_chat.operators._cost import accumulate_cost
    from reactive_chat.operators._extract import extract_reasoning, extract_text, skip_empty
    from reactive_chat.operators._finish_reason import detect_finish_reason
    from reactive_chat.operators._guard_output import guard_output
    from reactive_chat.operators._map_async import map_async
    from reactive_chat.operators._on_end import on_end
    from reactive_chat.operators._redact import redact
    from reactive_chat.operators._sentences import sentences
    from reactive_chat.operators._split_reasoning import split_reasoning
    from reactive_chat.operators._stop_at import stop_at
    from reactive_chat.operators._stop_when import stop_when
    from reactive_chat.operators._usage import accumulate_usage
else:
    _get_attribute, _list_attributes = export_lazily(
        __name__,
        {
            "_aggregate": ["aggregate", "aggregate_each"],
            "_coalesce": ["coalesce"],
            "_cost": ["accumulate_cost"],
            "_extract": ["extract_reasoning", "extract_text", "skip_empty"],
            "_finish_reason": ["detect_finish_reason"],
            "_guard_output": ["guard_output"],
            "_map_async": ["map_async"],
            "_on_end": ["on_end"],
            "_redact": ["redact"],
            "_sentences": ["sentences"],
            "_split_reasoning": ["split_reasoning"],
            "_stop_at": ["stop_at"],
            "_stop_when": ["stop_when"],
            "_usage": ["accumulate_usage"],
        },
    )

    def __getattr__(name: str) -> object:
        return find_operator(name) or _get_attribute(name)

    def __dir__() -> list[str]:
        return sorted({*_list_attributes(), *__all__})


__all__ = [
    "accumulate_cost",
    "accumulate_usage",
    "aggregate",
    "aggregate_each",
    "coalesce",
    "detect_finish_reason",
    "extract_reasoning",
    "extract_text",
    "guard_output",
    "map_async",
    "on_end",
    "redact",
    "sentences",
    "skip_empty",
    "split_reasoning",
    "stop_at",
    "stop_when",
]
__all__ += combining.__all__
__all__ += flattening.__all__
__all__ += multicasting.__all__
__all__ += windowing.__all__
