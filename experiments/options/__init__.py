"""Defines the flags that several commands share, and turns their values into arguments."""
