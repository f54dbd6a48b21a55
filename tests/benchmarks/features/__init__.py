"""Tools, structured output and advisors, compared with the agents of pydantic-ai and LangChain."""
