"""What a model should not be relying on: finding it, proving it, and removing it."""
