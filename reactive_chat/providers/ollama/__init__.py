"""Ollama's native /api/chat protocol."""
