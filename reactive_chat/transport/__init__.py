"""HTTP requests, and the framing of response bodies into events."""
