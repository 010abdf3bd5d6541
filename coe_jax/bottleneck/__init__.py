"""CBM-zero: a linear head, rewritten exactly as a sum over named concepts."""
