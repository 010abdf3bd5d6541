"""Finds photos, decodes them, and feeds them to a model."""
