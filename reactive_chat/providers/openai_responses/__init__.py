"""OpenAI's Responses protocol, in stateless mode."""
