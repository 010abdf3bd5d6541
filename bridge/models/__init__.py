"""Torch classifiers: building them, and splitting them into features and a head."""
