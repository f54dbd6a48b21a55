"""Looks up prices: custom prices first, then the catalog that genai-prices bundles."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from reactive_chat._internal.extras import MissingExtraError, import_extra
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.meter import Attempt, Ending
from reactive_chat.domain.prices import EXACT_ARITHMETIC, Cost, Price
from reactive_chat.domain.response import ChatResponseMetadata
from reactive_chat.domain.usage import Usage, UsageDetail

_IDENTICAL_IDS = (
    "anthropic azure baseten cerebras cohere deepseek fireworks groq mistral openai openrouter "
    "perplexity together zai"
)
# A provider without an entry has no catalog price, regardless of the model name.
_CATALOG_IDS = {name: name for name in _IDENTICAL_IDS.split()} | {
    "azure-responses": "azure",
    "bedrock": "aws",
    "foundry": "azure",
    "gemini": "google",
    "moonshot": "moonshotai",
    "openai-responses": "openai",
    "vertex": "google",
    "xai": "x-ai",
    "zhipu": "zhipuai",
}
_CATALOG_RATE_FIELDS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cache_read": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "reasoning": "output_reasoning_mtok",
}
_SNAPSHOT_SUFFIX = re.compile(r"(-\d{4}-\d\d-\d\d|[-@]\d{8}|-0\d{2,3}|[-:]latest)$")


type Prices = Mapping[str, Price | str]
"""Prices by "provider:model" or "provider:*". A str value names the catalog model whose price applies."""


class PriceList:
    """Looks up prices by provider and model."""

    def __init__(self, prices: Prices | None) -> None:
        if prices is not None and not (isinstance(prices, Mapping) and all(map(_is_entry, prices.items()))):
            raise ConfigurationError(f"prices must map 'provider:model' to a Price or alias, got {prices!r}")
        self._custom_prices = dict(prices or {})
        self._missing_extra_message = ""  # Cached, because a failing import is slow every time.

    def find(self, provider: str | None, *models: str | None) -> Price | None:
        """Return the price of the first of `models` that has one. Custom prices take precedence."""
        names = [model for model in models if model]
        custom = self._find_custom_price(provider, names) if self._custom_prices else None
        if isinstance(custom, Price):
            return custom
        if custom:
            provider, _, alias = custom.partition(":")
            names = names if alias == "*" else [alias]
        if provider in _CATALOG_IDS and not self._missing_extra_message:
            for name in names:
                if price := _find_catalog_price(_CATALOG_IDS[provider], name, int(time.time() // 60)):
                    return price
        return None

    def find_for_attempt(
        self, attempt: Attempt, metadata: ChatResponseMetadata | None = None
    ) -> Price | None:
        """Return the price of the responding model, or else the requested one. The extra is optional."""
        price = metadata and self.find_if_installed(metadata.provider, metadata.model, attempt.model)
        return price or self.find_if_installed(attempt.provider, attempt.model)

    def compute_cost(self, price: Price | None, provider: str | None, usage: Usage) -> Cost:
        """Price `usage` at `price`, and the details that name other models of `provider` at theirs."""

        def find_price(detail: UsageDetail) -> Price | None:
            return self.find_if_installed(detail.provider or provider, detail.model)

        return price.compute_cost(usage, find_price) if price else Cost()

    def compute_attempt_cost(self, attempt: Attempt, ending: Ending) -> Cost:
        metadata = ending.response.metadata
        price = self.find_for_attempt(attempt, metadata)
        return self.compute_cost(price, metadata.provider or attempt.provider, ending.usage)

    def build_unknown_price_error(self, attempt: Attempt) -> ConfigurationError:
        """Return the error for a request that a money budget cannot price."""
        model = f"{attempt.provider}:{attempt.model}"
        hint = self.describe_remedy(attempt)
        return ConfigurationError(f"A money budget cannot use {model}, whose price is unknown. {hint}")

    def describe_remedy(self, attempt: Attempt) -> str:
        """Return how to give a price to the model of `attempt`."""
        model = f"{attempt.provider}:{attempt.model}"
        return self._missing_extra_message or f"Pass prices={{{model!r}: Price(input, output)}}"

    def find_if_installed(self, provider: str | None, *models: str | None) -> Price | None:
        try:
            return self.find(provider, *models)
        except MissingExtraError as error:
            self._missing_extra_message = error.message
            return None

    def _find_custom_price(self, provider: str | None, names: list[str]) -> Price | str | None:
        for name in (*names, *(_SNAPSHOT_SUFFIX.sub("", name) for name in names), "*"):
            for prefix in provider, provider and provider.removesuffix("-responses"):
                if price := self._custom_prices.get(f"{prefix}:{name}"):
                    return price
        return None


def _is_entry(entry: tuple[object, object]) -> bool:
    """Check that the key is a "provider:model" name, and the value a `Price` or another such name."""
    names = entry[:1] if isinstance(entry[1], Price) else entry
    return all(isinstance(name, str) and ":" in name for name in names)


class _CatalogPrice(Price, frozen=True, kw_only=True):
    """Plain tokens use the inherited rates, which is faster. genai-prices computes the details."""

    catalog_provider: Any
    catalog_model: Any
    timestamp: datetime

    def compute_detail_cost(self, detail: UsageDetail) -> Cost:
        catalog = import_extra("genai_prices", "cost")
        units = import_extra("genai_prices.data_units", "cost").unit_data
        rates = self.catalog_model.get_prices(self.timestamp)

        def is_priced(unit: str) -> bool:
            # A kind of token without a rate has that of its parent. A request fee includes the searches.
            return unit in units and bool(
                unit.endswith("_tokens")
                or getattr(rates, units[unit]["price_key"]) is not None
                or (unit == "web_searches" and rates.requests_kcount)
            )

        counts = {unit: count for unit, count in detail.units.items() if is_priced(unit)}
        is_complete = len(counts) == len(detail.units) and all(
            map(self._has_rates, detail.conditions.items())
        )
        # genai-prices needs the overlap of the cache and each modality. If unreported, assume the minimum.
        uncached = counts.get("input_tokens", 0) - counts.get("cache_read_tokens", 0)
        for modality in ("audio", "image", "video"):
            overlap = max(counts.get(f"input_{modality}_tokens", 0) - uncached, 0)
            counts.setdefault(f"cache_{modality}_read_tokens", overlap)
        with suppress(ValueError):  # The counts are inconsistent.
            calculation = self.catalog_model.calc_price(
                catalog.Usage(**counts),
                self.catalog_provider,
                genai_request_timestamp=self.timestamp,
                price_context=detail.conditions,
            )
            return Cost(calculation.total_price, is_complete)
        return Cost(super().compute_detail_cost(detail).minimum)

    def _has_rates(self, condition: tuple[str, str]) -> bool:
        """The variants of a model do not apply to another provider that resells it."""
        model = self.catalog_model
        has_variant = any(condition in variant.when.items() for variant in model.price_variants or ())
        return has_variant and any(model is listed for listed in self.catalog_provider.models)


# Cached per minute, because some prices depend on the date or the time of day.
@lru_cache(maxsize=1024)
def _find_catalog_price(provider: str, model: str, minute: int) -> Price | None:
    if provider == "openrouter" and "/" not in model:
        return None
    snapshot = import_extra("genai_prices.data_snapshot", "cost").get_snapshot()
    try:
        provider_info, model_info = snapshot.find_provider_model(model, None, provider, None)
    except LookupError:
        return None
    timestamp = datetime.fromtimestamp(minute * 60, UTC)
    catalog_prices = model_info.get_prices(timestamp)
    rates = {name: getattr(catalog_prices, field) for name, field in _CATALOG_RATE_FIELDS.items()}
    if rates["input"] is None or rates["output"] is None:
        # The catalog has no token rates for free models, or for those billed in other units.
        return Price(0, 0) if model_info.id.endswith(":free") else None
    rates["request"] = EXACT_ARITHMETIC.divide(catalog_prices.requests_kcount or 0, 1000)

    def get_rates_above(tokens: int) -> dict[str, Any]:
        return {name: _get_rate_above(rate, tokens) for name, rate in rates.items()}

    starts = {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
    return _CatalogPrice(
        **get_rates_above(-1),
        above={start: Price(**get_rates_above(start)) for start in starts},
        catalog_provider=provider_info,
        catalog_model=model_info,
        timestamp=timestamp,
    )


def _get_rate_above(rate: Any, tokens: int) -> Any:
    if not hasattr(rate, "tiers"):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if tier.start <= tokens), rate.base)
