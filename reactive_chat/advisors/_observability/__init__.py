"""The `log`, `meter` and `telemetry` advisors."""
