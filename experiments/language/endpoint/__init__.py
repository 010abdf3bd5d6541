"""Runs the language steps through an OpenAI-compatible server."""
