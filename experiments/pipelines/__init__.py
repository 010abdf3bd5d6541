"""`Run`, and the steps behind its methods."""
