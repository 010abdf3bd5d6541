"""Saves and loads a bottleneck as one `.npz` file, without pickle."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from coe_jax.bottleneck.method import Method
from coe_jax.bottleneck.model import ConceptBottleneck, Diagnostics, relative_residual
from coe_jax.files import PathLike, atomic_write, check_version

FORMAT_VERSION = 2
_ARRAYS = [
    f.name for f in dataclasses.fields(ConceptBottleneck) if f.default is dataclasses.MISSING
]
_OPTIONAL = ("dense_r2", "residual")


def save(path: PathLike, cbm: ConceptBottleneck, metadata: Mapping[str, Any] | None = None) -> None:
    """Writes a bottleneck to one file, which appears only once it is complete.

    Args:
        path: Exactly where; no suffix is added. Missing folders are made.
        cbm: The bottleneck, with its `diagnostics` if it has any.
        metadata: Anything that JSON can hold, such as the concepts' names.

    >>> import tempfile
    >>> from coe_jax import from_projection
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/cbm.npz", from_projection([[2]], [0], [[3]], None), {"names": ["red"]})
    ...     cbm, metadata = load_with_metadata(f"{folder}/cbm.npz")
    >>> cbm.weight.tolist(), metadata
    ([[2.0]], {'names': ['red']})
    """
    with atomic_write(path) as file:
        file.write(to_bytes(cbm, metadata))


def _as_text(values: Mapping[str, Any]) -> np.ndarray:
    """Encodes a mapping as JSON, in an array of bytes."""
    return np.frombuffer(json.dumps(dict(values), default=np.generic.item).encode(), np.uint8)


def to_bytes(cbm: ConceptBottleneck, metadata: Mapping[str, Any] | None) -> bytes:
    """Returns the contents of the `.npz` file that `save` writes."""
    arrays = {name: getattr(cbm, name) for name in _ARRAYS}
    if cbm.diagnostics is not None:
        for name, value in cbm.diagnostics._asdict().items():
            arrays[f"diagnostics.{name}"] = value
    arrays |= {name: getattr(cbm, name) for name in _OPTIONAL if getattr(cbm, name) is not None}
    method = cbm.method and cbm.method._asdict()
    arrays["fitted"] = _as_text({"outputs": cbm.outputs, "method": method, "steps": cbm.steps})
    file = io.BytesIO()
    np.savez(file, format_version=FORMAT_VERSION, metadata=_as_text(metadata or {}), **arrays)
    return file.getvalue()


def load_with_metadata(path: PathLike) -> tuple[ConceptBottleneck, dict[str, Any]]:
    """Reads a bottleneck and the metadata that was saved with it.

    Args:
        path: A file that `save` wrote.

    Returns:
        The bottleneck, and the metadata, which is empty if none was saved.
    """
    try:
        with open(path, "rb") as file:
            stored = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        check_version(path, stored["format_version"].item(), FORMAT_VERSION)
        fields: dict[str, Any] = {name: jnp.asarray(stored[name]) for name in _ARRAYS}
        if "diagnostics.r2" in stored:
            values = [jnp.asarray(stored[f"diagnostics.{name}"]) for name in Diagnostics._fields]
            fields["diagnostics"] = Diagnostics(*values)
        fields |= {name: jnp.asarray(stored[name]) for name in _OPTIONAL if name in stored}
        if "residual" not in fields:
            parts = (fields[name] for name in ("class_weight", "weight", "head_weight"))
            fields["residual"] = relative_residual(*parts)
        if "fitted" in stored:  # version 1 has only exclusive outputs, and no method
            fields |= json.loads(stored["fitted"].tobytes())
            fields["method"] = fields["method"] and Method(**fields["method"])
        metadata = json.loads(stored["metadata"].tobytes())
        return ConceptBottleneck(**fields), metadata
    except (KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a whole bottleneck file ({error}).") from error


def load(path: PathLike) -> ConceptBottleneck:
    """Reads a bottleneck.

    Args:
        path: A file that `save` wrote.

    Returns:
        The bottleneck, without the metadata.
    """
    cbm, _ = load_with_metadata(path)
    return cbm
