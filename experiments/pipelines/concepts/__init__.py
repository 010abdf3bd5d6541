"""CBM-zero with names: from images or arrays to a fit that can be read."""
