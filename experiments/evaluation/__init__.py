"""Runs the experiments of both papers, and further ones that the papers lack."""
