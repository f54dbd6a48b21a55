"""Google's streamGenerateContent protocol, for the Gemini API and Vertex AI."""
