"""Every access to a dependency's private API. Each has a reason, a test and an upper version bound."""
