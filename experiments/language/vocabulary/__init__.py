"""The built-in visual words, and their embeddings."""
