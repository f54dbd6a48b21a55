"""Reads what generateContent bills besides plain tokens."""

import re
from collections import defaultdict
from collections.abc import Iterable

from reactive_chat.domain.usage import Usage, sanitize_count
from reactive_chat.providers.usage_details import add_detail, get_field
from reactive_chat.providers.wire import Json

_MODALITIES = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
_UNIT_TEMPLATES = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
# These bill each grounded prompt. Later models bill each query.
_BILLED_PER_PROMPT = re.compile(r"gemini-[12]\b")


def add_gemini_detail(usage: Usage, raw: Json, model: str, extras: Iterable[Json]) -> Usage:
    """Add the modalities and the tier of the `raw` usage, and the searches in the candidates' `extras`."""
    units: defaultdict[str, int] = defaultdict(int)
    for key, template in _UNIT_TEMPLATES.items():
        for entry in raw.get(key) or ():
            if modality := _MODALITIES.get(get_field(entry, "modality")):
                units[template.format(modality)] += sanitize_count(entry.get("tokenCount")) or 0
    groundings = (get_field(item, "groundingMetadata", "webSearchQueries") or () for item in extras)
    query_count = len({str(query) for queries in groundings for query in queries if query})
    units["web_searches"] = min(query_count, 1) if _BILLED_PER_PROMPT.search(model) else query_count
    tier = str(raw.get("trafficType") or raw.get("serviceTier") or "").removeprefix("ON_DEMAND_")
    return add_detail(usage, units, service_tier=tier)
