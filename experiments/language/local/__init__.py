"""Runs the language steps with local models, which need no key."""
