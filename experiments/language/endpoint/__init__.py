"""The language steps through an OpenAI-compatible server."""
