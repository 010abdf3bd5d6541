"""Converts typed records to plain JSON values, and rebuilds them from their annotations."""

import base64
import dataclasses
import functools
import io
import types
import typing
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def to_plain(value: Any) -> Any:
    """Converts a value for JSON: a dataclass to an object, a tuple to a list, an array to text."""
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: to_plain(getattr(value, field.name)) for field in fields}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, np.ndarray):
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return base64.b64encode(zlib.compress(file.getvalue())).decode()
    if isinstance(value, np.generic):
        return value.item()
    return value


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    """Gives a record's annotations. Looking them up takes longer than rebuilding the record."""
    return typing.get_type_hints(kind)


def from_plain(kind: Any, plain: Any) -> Any:
    """Rebuilds a value of the type `kind` from what `to_plain` made of it."""
    if plain is None or kind in (int, float, str):
        return plain
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return from_plain(_member_for(arguments, plain), plain)
    if kind is np.ndarray:
        return np.load(io.BytesIO(zlib.decompress(base64.b64decode(plain))))
    if origin is dict:
        return {key: from_plain(arguments[1], item) for key, item in plain.items()}
    if origin in (list, Sequence):
        return [from_plain(arguments[0], item) for item in plain]
    if origin is tuple:
        kinds = arguments[:1] * len(plain) if arguments[-1] is Ellipsis else arguments
        return tuple(map(from_plain, kinds, plain))
    if hasattr(kind, "_fields"):  # a NamedTuple
        return kind(*map(from_plain, _field_types(kind).values(), plain))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _field_types(kind)
        return kind(**{name: from_plain(hints[name], item) for name, item in plain.items()})
    return plain


def _member_for(members: tuple[Any, ...], plain: Any) -> Any:
    """Picks the member of a union that a plain value stands for."""
    if type(plain) in members:
        return type(plain)
    return next(member for member in members if member not in (str, types.NoneType))
