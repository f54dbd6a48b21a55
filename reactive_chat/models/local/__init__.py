"""A Hugging Face chat model, on this machine."""
