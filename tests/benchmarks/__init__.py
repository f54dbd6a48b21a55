"""Client CPU of reactive_chat and its peers on loopback: `python -m tests.benchmarks --help`."""
