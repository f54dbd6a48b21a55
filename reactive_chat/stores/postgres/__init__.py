"""What the PostgreSQL history, ledger and run log share: connections, tables and column encodings."""
