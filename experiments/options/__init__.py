"""The flags that several commands share, and what their values stand for."""
