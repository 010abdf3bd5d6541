"""Holds the built-in visual words, and their embeddings."""
