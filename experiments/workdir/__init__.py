"""Stores a work folder's settings and cache, and tells which of its results are stale."""
