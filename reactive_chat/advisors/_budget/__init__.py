"""The `budget` advisor."""
