"""Finding what a classifier rests on, and changing its last layer to drop it."""
