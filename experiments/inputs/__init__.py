"""Reads what users bring: photos, folders, lists, tables and arrays."""
