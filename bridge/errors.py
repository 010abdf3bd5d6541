"""The errors that callers may want to tell apart. Other bad input raises `ValueError`."""


class UnsupportedArchitectureError(ValueError):
    """The relevance rules do not cover something that the model does."""

    def __init__(self, cause: str):
        super().__init__(
            f"Relevance rules do not cover this model: {cause}. Rank its channels by activation "
            'instead: --ranking=activation, or ranking="activation" in Python.'
        )


class BackendError(RuntimeError):
    """A language back end cannot go on: a bad key, an exhausted quota or a reached cap."""


class ItemError(RuntimeError):
    """One request to a language back end failed. The others go on."""
