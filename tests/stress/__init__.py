"""Stress tests. Each module's `run_check(size, seed)` asserts its invariants and returns a summary."""
