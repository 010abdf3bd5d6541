"""What a work folder remembers, keyed by content and settings."""
