"""The experiments of both papers, and those that they lack."""
