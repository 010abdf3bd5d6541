"""Defines the two ways in which a language step fails."""


class BackendError(RuntimeError):
    """A language back end cannot go on: a bad key, an exhausted quota or a reached cap."""


class ItemError(RuntimeError):
    """One request to a language back end failed. The others go on."""
