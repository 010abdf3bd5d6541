"""Builds torch classifiers, and splits them into features and a head."""
