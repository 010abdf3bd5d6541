"""Renders stored results as self-contained HTML pages."""
