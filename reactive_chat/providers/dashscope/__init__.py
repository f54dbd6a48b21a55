"""Alibaba's native DashScope protocol, for its text and multimodal endpoints."""
