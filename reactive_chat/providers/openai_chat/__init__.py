"""OpenAI's Chat Completions protocol, which most vendors and gateways also implement."""
