"""Splits a response body into events: SSE, NDJSON and AWS event streams."""
