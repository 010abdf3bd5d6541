"""Computes what each channel adds to a class score, and where (Concept Relevance Propagation)."""
