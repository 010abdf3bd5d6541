"""Concept Relevance Propagation: what each channel adds to a class score, and where."""
