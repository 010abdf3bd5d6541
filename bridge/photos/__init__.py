"""Finding photos, decoding them, and feeding them to a model."""
