"""Holds `Run`, and the steps from each kind of request to its stored result."""
