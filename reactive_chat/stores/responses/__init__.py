"""Storage for the response cache."""
