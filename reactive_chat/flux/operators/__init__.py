"""Operators for items of any type. Each is imported on first use."""
