"""Finds a model's shortcuts, proves that it relies on them, and repairs its last layer."""
