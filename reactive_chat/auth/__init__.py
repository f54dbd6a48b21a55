"""Credentials for requests."""
