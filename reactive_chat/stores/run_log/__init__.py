"""The log of durable runs: an interface, and a module for each backend."""
