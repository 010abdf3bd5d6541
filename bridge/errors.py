"""Defines the errors that callers may want to tell apart. Other bad input raises `ValueError`."""

import importlib.util


class UnsupportedArchitectureError(ValueError):
    """Raised when the relevance rules do not cover something that the model does."""

    def __init__(self, cause: str):
        super().__init__(
            f"Relevance rules do not cover this model: {cause}. Give that layer a rule with "
            "bridge.register_rule, or rank channels by gradient × activation, which is noisier: "
            '--ranking=gradient, or ranking="gradient" in Python.'
        )


def require_bridge(*packages: str, extra: str = "bridge") -> None:
    """Raises an error that names the extra to install, if one of the packages is missing.

    By default it checks torch, timm and transformers. Without this, an import would fail deep
    inside a run.
    """
    for package in packages or ("torch", "timm", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"This needs {package}, which comes with the {extra} extra: "
                f'run pip install ".[{extra}]" in the coe-jax checkout.',
                name=package,
            )
