"""Models that wrap other models: fallback, hedging and rate limits."""
