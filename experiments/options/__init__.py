"""Flags that several commands share. A command accepts only the groups that it imports."""
