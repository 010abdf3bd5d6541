"""Holds the steps behind the methods of `Run`."""
