"""One request: retries, timeouts, interceptors, parsing and assembly."""
