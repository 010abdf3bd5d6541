"""Torch classifiers and image-text encoders."""
