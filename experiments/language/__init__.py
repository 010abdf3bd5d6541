"""Holds the steps that produce or read words, locally or through an endpoint."""
