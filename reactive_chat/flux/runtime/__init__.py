"""Executors, event loops, the thread pool and shutdown."""
