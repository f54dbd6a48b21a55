"""The `memory` advisor."""
