"""Budget storage: the interface, and one module for each backend."""
